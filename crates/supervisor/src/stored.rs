//! Passes on the write broker's questions of whether the store has a sound copy of a file.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use sandkeep_client::Client;
use sandkeep_journal::{CopyQuestion, read_frame, write_frame};
use sandkeep_protocol::runtime::CheckCopies;
use sandkeep_types::{RunId, SandboxId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// With no answer the broker makes a copy of its own, so the run need not wait for services that
/// are down. It is long enough to read back many gigabytes.
const PATIENCE: Duration = Duration::from_secs(20);
/// How long the services are left alone after they have failed.
const PAUSE: Duration = Duration::from_secs(5);

/// Ends when the broker does.
pub async fn answer_questions(
    client: Client,
    sandbox: SandboxId,
    run: RunId,
    broker: UnixStream,
) -> std::io::Result<()> {
    broker.set_nonblocking(true)?;
    let (mut broker, mut bytes) = (tokio::net::UnixStream::from_std(broker)?, Vec::new());
    let (link, mut failed) = (client.link().clone().patient(Duration::ZERO), None::<Instant>);
    while broker.read_buf(&mut bytes).await? > 0 {
        let Some(question) = read_frame::<CopyQuestion>(&mut bytes.as_slice())? else { continue };
        let mut sound = Vec::new();
        if failed.is_none_or(|at| at.elapsed() > PAUSE) {
            match tokio::time::timeout(PATIENCE, link.call(CheckCopies { sandbox, run, question }))
                .await
            {
                Ok(Ok(answer)) => sound = answer,
                _ => failed = Some(Instant::now()),
            }
        }
        bytes.clear();
        write_frame(&mut bytes, &sound)?;
        broker.write_all(&std::mem::take(&mut bytes)).await?;
    }
    Ok(())
}
