//! A sandbox for any MCP client.

mod excerpt;
mod requests;
mod stdio;
mod tools;

use std::io::{IsTerminal, stdin};
use std::sync::Arc;

use clap::Args;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use sandkeep_operations::block_on;
use sandkeep_types::{Error, HostPath, Result};
use tokio::runtime::Handle;
use tokio::sync::watch;

use self::requests::Request;
use self::tools::{Answer, Tools};
use crate::Global;
use crate::context::Context;
use crate::output::say;

/// Give an MCP client this project's sandbox, over stdin and stdout
///
/// Its tools are run, log, diff, snapshot, undo, redo and fork. None can widen the policy: allow
/// what the client needs with `sandkeep policy`, or in `sandkeep ui`.
#[derive(Args)]
#[command(after_help = "\
Examples:
  claude mcp add sandkeep -- sandkeep mcp
  codex mcp add sandkeep -- sandkeep mcp -n api    # that sandbox, wherever the client starts")]
pub struct Mcp {}

struct Server {
    tools: Arc<Tools>,
    workspace: HostPath,
    /// Its sender goes when stdin ends.
    input: watch::Receiver<()>,
}

impl Mcp {
    pub fn execute(self, global: Global) -> Result<u8> {
        block_on(async {
            let mut context = Context::connect(global).await?;
            let sandbox = context.find_or_create().await?;
            if stdin().is_terminal() {
                say("this is for an MCP client to start, and reads JSON-RPC; Ctrl-D ends it");
            }
            let (transport, input) = stdio::open()?;
            let server = Server {
                workspace: sandbox.workspace.clone(),
                tools: Arc::new(Tools::new(context.client, sandbox)),
                input,
            };
            let failed = |cause: &dyn std::error::Error| {
                Error::failed(format!("cannot serve the client: {cause}"))
            };
            match server.serve(transport).await {
                Ok(serving) => serving.waiting().await.map(|_| 0).map_err(|cause| failed(&cause)),
                Err(ServerInitializeError::ConnectionClosed(_)) => Ok(0),
                Err(cause) => Err(failed(&cause)),
            }
        })
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandkeep", env!("CARGO_PKG_VERSION")))
            .with_instructions(format!(
                "Commands run confined to the project in {}, and what they change there can be \
                 undone. Only the user can allow what is denied: pass the hint on to them.",
                self.workspace
            ))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(requests::catalogue()))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let request = Request::parse(&call.name, call.arguments.unwrap_or_default())?;
        let (tools, mut input) = (Arc::clone(&self.tools), self.input.clone());
        let stop = async move {
            tokio::select! {
                () = context.ct.cancelled() => {}
                _ = input.changed() => {}
            }
        };
        // A thread each, so that a long diff holds up no other call.
        let answer = tokio::task::spawn_blocking(move || {
            Handle::current().block_on(async { tools.call(request?, stop).await })
        });
        let answer =
            answer.await.map_err(|why| ErrorData::internal_error(why.to_string(), None))?;
        let Answer { text, failed } = answer.unwrap_or_else(Answer::from);
        let content = vec![ContentBlock::text(text)];
        Ok(if failed { CallToolResult::error(content) } else { CallToolResult::success(content) }
            .into())
    }
}
