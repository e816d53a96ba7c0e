//! Answering for a detached run's terminal and output.

use std::sync::Arc;
use std::time::Duration;

use sandkeep_console::{Console, Size};
use sandkeep_protocol::runs::Attached;
use sandkeep_protocol::supervisor::{AwaitOutput, DescribeConsole, Keys, SetSize};
use sandkeep_rpc::Link;
use sandkeep_types::{Error, Result};

use crate::live::Live;

const LONG_POLL: Duration = Duration::from_secs(1);
/// Long enough for a program to have seen one size before it gets the next.
const BETWEEN_SIZES: Duration = Duration::from_millis(100);

impl Live {
    fn console(&self) -> Result<&Console> {
        self.console.as_deref().ok_or_else(|| Error::refused("the run is not detached"))
    }

    pub async fn describe_console(
        self: Arc<Self>,
        _: Link,
        _: DescribeConsole,
    ) -> Result<Attached> {
        let (scrollback, prelude) = self.console()?.scrollback();
        Ok(Attached { has_terminal: self.console()?.is_terminal(), scrollback, prelude })
    }

    pub async fn await_output(self: Arc<Self>, _: Link, call: AwaitOutput) -> Result<()> {
        let console = self.console()?;
        if call.is_attached {
            console.note_attached();
        }
        let _ = tokio::time::timeout(LONG_POLL, console.output_after(call.position)).await;
        Ok(())
    }

    pub async fn keys(self: Arc<Self>, _: Link, call: Keys) -> Result<u64> {
        self.console()?.send_keys(&call.keys).map(|count| count as u64)
    }

    /// A full-screen program draws all again only when its size changes.
    pub async fn set_size(self: Arc<Self>, _: Link, call: SetSize) -> Result<()> {
        if call.redraw {
            self.console()?
                .resize(Size { columns: call.size.columns.saturating_sub(1), ..call.size })?;
            tokio::time::sleep(BETWEEN_SIZES).await;
        }
        self.console()?.resize(call.size)
    }
}
