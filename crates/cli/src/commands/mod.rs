//! The subcommands. Each returns its exit status.

mod agent;
mod agents;
mod attach;
mod backup;
mod changes;
mod completions;
mod copy;
mod daemon;
mod diff;
mod doctor;
mod events;
mod guard;
mod held;
mod highlight;
mod init;
mod log;
mod login;
mod mcp;
mod nodes;
mod plan;
mod policy;
mod publish;
mod repositories;
mod restored;
mod rewind;
mod run;
mod runs;
mod sandbox;
mod serve;
mod snapshot;
mod status;
pub mod summary;
mod ui;
mod undo;
mod users;
mod welcome;

pub use self::completions::complete_if_asked;
pub use self::welcome::welcome;

use clap::Subcommand;
use sandkeep_confine::{container_init, remount};
use sandkeep_operations::launch::OWN_FAILURE;
use sandkeep_operations::{block_on, conversation, worker};
use sandkeep_types::{Error, Result};

use crate::Global;
use crate::context::Context;
use crate::printer::Printer;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run a command confined to this project, with a checkpoint before and after
    Run(Box<run::Run>),
    /// Be an editor's ACP agent, and run the real one confined
    Acp(Box<run::Acp>),
    /// Send one prompt to an agent, and stream its answer
    Agent(agent::Agent),
    /// Log in to a subscription once, for every sandbox
    Login(login::Login),
    /// Browse the steps beside their diffs; undo, allow and approve with one key
    Ui(ui::Ui),
    /// Give an MCP client this project's sandbox, over stdin and stdout
    Mcp(mcp::Mcp),
    /// Serve the HTTP API, for E2B's SDKs and for the command line elsewhere
    Serve(serve::Serve),
    #[command(flatten)]
    Request(Request),
    #[command(subcommand)]
    Guard(guard::Guard),
    #[command(subcommand)]
    Daemon(daemon::Daemon),
    /// Try each thing that Sandkeep relies on, and print the cure for what is missing
    Doctor(doctor::Doctor),
    Backup(backup::Backup),
    /// Print the script that makes a shell complete commands and names
    Completions(completions::Completions),
    /// Do one piece of work for the process that has started this one
    #[command(name = sandkeep_console::WORKER_COMMAND, hide = true)]
    Worker {
        socket: String,
    },
    /// Serve commands and files, inside a hosted sandbox
    #[command(name = sandkeep_supervisor::ENVD_COMMAND, hide = true)]
    Envd,
    /// Be a container's first process
    #[command(name = container_init::COMMAND, hide = true)]
    Keep {
        init_settings: String,
    },
    /// Fork an agent's conversation, inside its sandbox
    #[command(name = conversation::COMMAND, hide = true)]
    ForkConversation {
        request: String,
    },
    /// Have a commit or a tag signed, from inside a sandbox
    #[command(name = sandkeep_supervisor::SIGN_COMMAND, hide = true)]
    SignGitObject {
        socket: std::path::PathBuf,
    },
    /// Write a container's volume to a tar file
    #[command(name = sandkeep_operations::volume::COMMAND, hide = true)]
    PackVolume {
        to: std::path::PathBuf,
    },
    /// Protect a path of a live container again
    #[command(name = remount::COMMAND, hide = true)]
    Remount {
        job: String,
    },
}

/// The commands that only talk to the services.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Request {
    /// List the live runs
    Ps(runs::Ps),
    /// Join the terminal of a detached run, with its scrollback. Ctrl-\ leaves it running again
    Attach(attach::Attach),
    /// Print what a detached run has printed: its stdout to stdout, and its stderr to stderr
    Output(runs::Output),
    /// Wait until a run has ended, and exit with its status
    Wait(runs::Wait),
    /// End runs: SIGTERM, and SIGKILL five seconds later
    Stop(runs::Stop),
    /// List the steps, oldest first, with the files that each changed and what it was denied
    Log(log::Log),
    /// Show what the last run changed, as a patch that `git apply` takes
    Diff(diff::Diff),
    /// Revert what the last run changed, and keep your own later edits and commits
    Undo(undo::Undo),
    /// Take the files and the agent's conversation back to before a prompt
    Rewind(rewind::Rewind),
    /// Bring back what the last undo or rewind reverted
    Redo(undo::Redo),
    /// Bring in a protected file that a run wrote, such as a git hook or an .envrc
    Accept(undo::Accept),
    /// Show what is enforced, what snapshots cover, and what they do not
    Status(status::Status),
    /// List the known agents, and what of your set-up each gets and lacks
    Agents(agents::Agents),
    #[command(subcommand)]
    Policy(policy::Policy),
    /// Grant what this project's sandkeep.yaml and devcontainer ask for, until their content changes
    Trust(policy::Trust),
    /// Make a port of a live run reachable on this machine's loopback, and print its URL
    Publish(publish::Publish),
    #[command(subcommand)]
    Approvals(guard::Approvals),
    /// Propose presets for this project, from its lock files
    Init(init::Init),
    /// Make a sandbox with a name of your choice; `run` makes one by itself
    Create(sandbox::Create),
    /// Copy files into or out of a sandbox's workspace, on any node
    Cp(copy::Cp),
    /// List the sandboxes
    List(sandbox::List),
    /// End a sandbox and delete its private home. A directory of your own always stays
    Destroy(sandbox::Destroy),
    /// Take a snapshot, then reset the sandbox's package caches, or make its container anew
    Rebuild(sandbox::Rebuild),
    /// Merge a fork back into the sandbox that it came from
    Apply(sandbox::Apply),
    #[command(subcommand)]
    Snapshot(snapshot::Snapshot),
    #[command(subcommand)]
    Plan(plan::Plan),
    /// Print the event log: as JSON lines, or briefly on a terminal
    Events(events::Events),
    /// List the nodes of the cluster and how busy each is; drain, resume or forget one
    Nodes(nodes::Nodes),
    /// Move a sandbox to another node, with its name, history and private home
    Move(nodes::Move),
    #[command(subcommand)]
    Token(users::Token),
    /// Show or set the most that a user's sandboxes may have together
    Quota(users::Quota),
}

impl Command {
    pub fn failure_status(&self) -> u8 {
        match self {
            // 1 is its command's.
            Self::Run(_) | Self::Acp(_) | Self::Agent(_) => OWN_FAILURE,
            // After 1, every agent would make the call.
            Self::Guard(_) => 2,
            _ => 1,
        }
    }

    pub fn execute(self, global: Global) -> Result<u8> {
        match self {
            Self::Run(run) => run.execute(global),
            Self::Acp(acp) => acp.run.serve_editor(global),
            Self::Agent(agent) => agent.execute(global),
            Self::Login(login) => login.execute(&global),
            Self::Ui(ui) => ui.execute(global),
            Self::Mcp(mcp) => mcp.execute(global),
            Self::Serve(serve) => serve.execute(global.json),
            Self::Envd => sandkeep_envd::serve().map(|()| 0),
            Self::Guard(guard) => guard.execute(global),
            Self::Daemon(daemon) => daemon.execute(&global),
            Self::Backup(backup) => block_on(backup.execute(global)),
            Self::Doctor(doctor) => doctor.execute(global),
            Self::Completions(completions) => completions.execute(global.json),
            Self::Worker { socket } => worker::serve(&socket, &Printer { json: false }).map(|()| 0),
            Self::Keep { init_settings } => {
                let init_settings = serde_json::from_str(&init_settings);
                container_init::keep(
                    &init_settings.map_err(|cause| Error::usage(cause.to_string()))?,
                )
                .map(|()| 0)
            }
            Self::SignGitObject { socket } => {
                sandkeep_operations::git_signer::serve(&socket).map(|()| 0)
            }
            Self::ForkConversation { request } => conversation::serve(&request).map(|()| 0),
            Self::PackVolume { to } => sandkeep_operations::volume::pack(&to).map(|()| 0),
            Self::Remount { job } => {
                let job = serde_json::from_str::<remount::Remount>(&job);
                job.map_err(|cause| Error::usage(cause.to_string()))?.carry_out().map(|()| 0)
            }
            Self::Request(request) => {
                block_on(async { request.execute(&mut Context::connect(global).await?).await })
            }
        }
    }
}

impl Request {
    async fn execute(self, context: &mut Context) -> Result<u8> {
        match self {
            Self::Ps(command) => command.execute(context).await,
            Self::Attach(command) => command.execute(context).await,
            Self::Output(command) => command.execute(context).await,
            Self::Wait(command) => command.execute(context).await,
            Self::Stop(command) => command.execute(context).await,
            Self::Nodes(command) => command.execute(context).await,
            Self::Move(command) => command.execute(context).await,
            Self::Token(command) => command.execute(context).await,
            Self::Quota(command) => command.execute(context).await,
            Self::Log(command) => command.execute(context).await,
            Self::Diff(command) => command.execute(context).await,
            Self::Undo(command) => command.execute(context).await,
            Self::Rewind(command) => command.execute(context).await,
            Self::Redo(command) => command.execute(context).await,
            Self::Accept(command) => command.execute(context).await,
            Self::Agents(command) => command.execute(context).await,
            Self::Status(command) => command.execute(context).await,
            Self::Policy(command) => command.execute(context).await,
            Self::Trust(command) => command.execute(context).await,
            Self::Publish(command) => command.execute(context).await,
            Self::Approvals(command) => command.execute(context).await,
            Self::Init(command) => command.execute(context).await,
            Self::Create(command) => command.execute(context).await,
            Self::Cp(command) => command.execute(context).await,
            Self::List(command) => command.execute(context).await,
            Self::Destroy(command) => command.execute(context).await,
            Self::Rebuild(command) => command.execute(context).await,
            Self::Apply(command) => command.execute(context).await,
            Self::Snapshot(command) => command.execute(context).await,
            Self::Plan(command) => command.execute(context).await,
            Self::Events(command) => command.execute(context).await,
        }
    }
}
