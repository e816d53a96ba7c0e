//! Forking an agent's conversation before a prompt. This runs inside the sandbox, which can write the
//! transcripts and so must be all that they can reach.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use sandkeep_agents::conversation::{ConversationFormat, Position, claude, gemini};
use sandkeep_types::{
    ConversationId, Digest, Error, IoContext, Result, SandboxId, Timestamp, printable,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::block_on;
use crate::paths::cwd;

/// The hidden command of the `sandkeep` binary that calls [`fork`].
pub const COMMAND: &str = "fork-conversation";
const MAX_TRANSCRIPT: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
pub struct ForkRequest {
    pub format: ConversationFormat,
    pub program: String,
    pub position: Position,
    /// The conversation was begun in another workspace.
    pub is_moved: bool,
}

/// For a hook, where the vendor has no id for a prompt.
pub fn end_of(transcript: &Path) -> Option<(u64, Digest)> {
    let Ok(mut file) = File::open(transcript) else { return Some((0, Digest::of(&[]))) };
    let (length, mut tail) = (file.metadata().ok()?.len(), Vec::new());
    let start = file.seek(SeekFrom::Start(length.saturating_sub(Position::TAIL))).ok()?;
    file.take(length - start).read_to_end(&mut tail).ok()?;
    Some((length, Digest::of(&tail)))
}

/// Prints the result as JSON: the new conversation, or `null` if nothing came before the prompt.
pub fn serve(request: &str) -> Result<()> {
    let request = serde_json::from_str(request).map_err(|cause| Error::usage(cause.to_string()))?;
    writeln!(std::io::stdout(), "{}", json!(fork(&request))).cannot(|| "write stdout")
}

fn lacking() -> Error {
    Error::refused("this version of it does not say where a prompt lies in its conversation")
}

fn fork(request: &ForkRequest) -> Result<Option<ConversationId>> {
    let Position { conversation, id, transcript, end } = &request.position;
    let (old, id) =
        (conversation.as_ref().ok_or_else(lacking)?, || id.as_ref().ok_or_else(lacking));
    let (transcript, cwd) = (|| transcript.as_deref().ok_or_else(lacking), cwd()?);
    let new = random_uuid()?;
    let (copy, place) = match request.format {
        ConversationFormat::Codex => {
            return fork_by_codex(&request.program, old, id()?, &cwd).map(Some);
        }
        ConversationFormat::OpenCode => {
            return fork_by_opencode(request, old, id()?).map(Some);
        }
        ConversationFormat::Claude => {
            let beside = transcript()?.parent().ok_or_else(lacking)?;
            let own = claude::directory_for(&cwd.to_string_lossy()).filter(|_| request.is_moved);
            let directory = own.map_or(beside.into(), |name| beside.with_file_name(name));
            (
                claude::cut(&read(transcript()?)?, id()?, [old, &new])?,
                directory.join(format!("{new}.jsonl")),
            )
        }
        ConversationFormat::Gemini => {
            let end = end.ok_or_else(lacking)?;
            let whole = if end.0 == 0 { Vec::new() } else { read(transcript()?)? };
            let beside = transcript()?.parent().ok_or_else(lacking)?;
            let directory =
                if request.is_moved { register_with_gemini(beside, &cwd)? } else { beside.into() };
            let minute = format!("{:.16}", Timestamp::now().to_string()).replace(':', "-");
            (
                gemini::cut(&whole, end, [old, &new])?,
                directory.join(format!("session-{minute}-{new:.8}.jsonl")),
            )
        }
    };
    copy.map(|copy| write_new(&place, &copy).map(|()| new)).transpose()
}

fn random_uuid() -> Result<ConversationId> {
    let digits = Digest::of(&SandboxId::random()?.0).to_string();
    let part = |from: usize, to: usize| digits.get(from..to).unwrap_or_default();
    format!("{}-{}-4{}-a{}-{}", part(0, 8), part(8, 12), part(12, 15), part(15, 18), part(18, 30))
        .parse()
}

fn read(transcript: &Path) -> Result<Vec<u8>> {
    let action =
        || format!("read its transcript, {}", printable(transcript.as_os_str().as_encoded_bytes()));
    let found = transcript.metadata().cannot(action)?;
    if !found.is_file() || found.len() > MAX_TRANSCRIPT {
        return Err(Error::refused(format!(
            "its transcript is no file, or is larger than {} GiB",
            MAX_TRANSCRIPT >> 30
        )));
    }
    fs::read(transcript).cannot(action)
}

/// The agent sees all of it or none.
fn write_new(path: &Path, content: &[u8]) -> Result<()> {
    let (staged, directory) = (path.with_extension("partial"), path.parent().unwrap_or(path));
    let write = || {
        fs::create_dir_all(directory)?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&staged)?;
        file.write_all(content).and_then(|()| file.sync_all())?;
        fs::rename(&staged, path).and_then(|()| File::open(directory)?.sync_all())
    };
    write().inspect_err(|_| _ = fs::remove_file(&staged)).cannot(|| "write the forked conversation")
}

/// Gemini files conversations under a short name for each project. Returns the place of those of `cwd`.
fn register_with_gemini(chats: &Path, cwd: &Path) -> Result<PathBuf> {
    let top = chats.ancestors().nth(3).ok_or_else(lacking)?;
    let (list, cwd) = (top.join("projects.json"), &*cwd.to_string_lossy());
    let name = format!("fork-{:.8}", Digest::of(cwd.as_bytes()));
    let project = top.join("tmp").join(&name);
    let known = sandkeep_agents::amend(
        &fs::read(&list).unwrap_or_default(),
        &json!({ "projects": { cwd: name } }),
    );
    let write = || {
        fs::create_dir_all(&project)
            .and_then(|()| fs::write(project.join(".project_root"), cwd))?;
        known.map_or(Ok(()), |content| fs::write(&list, content))
    };
    write().cannot(|| "add the fork to Gemini's projects").map(|()| project.join("chats"))
}

/// It is ended when this is dropped. The run's own timeout covers one that never answers.
struct Server(Child);

impl Server {
    fn start(
        program: &str,
        arguments: &[&str],
    ) -> Result<(Self, impl Iterator<Item = String> + use<>)> {
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().cannot(|| format!("start {program}"))?;
        let lines = child
            .stdout
            .take()
            .into_iter()
            .flat_map(|output| BufReader::new(output).lines().map_while(Result::ok));
        Ok((Self(child), lines))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn refusal(why: &Value) -> Error {
    Error::refused(format!("it answered: {:.300}", printable(why.as_str().unwrap_or("nothing"))))
}

fn fork_by_codex(
    program: &str,
    thread: &ConversationId,
    turn: &ConversationId,
    cwd: &Path,
) -> Result<ConversationId> {
    let (mut server, lines) = Server::start(program, &["app-server"])?;
    let mut messages = lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok());
    let client = json!({ "clientInfo": { "name": "sandkeep", "version": "1" }, "capabilities": { "experimentalApi": true } });
    let fork =
        json!({ "threadId": thread, "beforeTurnId": turn, "cwd": cwd, "excludeTurns": true });
    let mut reply = Value::Null;
    for (method, params) in [("initialize", client), ("thread/fork", fork)] {
        let request = json!({ "id": method, "method": method, "params": params });
        // If it has ended, there is no reply either.
        let _ = server.0.stdin.as_mut().map(|input| writeln!(input, "{request}"));
        reply = messages.find(|message| message["id"] == method).unwrap_or_default();
        reply.get("result").ok_or_else(|| refusal(&reply["error"]["message"]))?;
    }
    // It writes out what it holds when its input ends.
    drop(server.0.stdin.take());
    messages.for_each(drop);
    reply["result"]["thread"]["id"].as_str().ok_or_else(lacking)?.parse()
}

fn fork_by_opencode(
    ForkRequest { program, is_moved, .. }: &ForkRequest,
    session: &ConversationId,
    message: &ConversationId,
) -> Result<ConversationId> {
    let (server, mut lines) =
        Server::start(program, &["serve", "--hostname=127.0.0.1", "--port=0", "--pure"])?;
    let address =
        lines.find_map(|line| Some(line.split_once("listening on ")?.1.trim().to_owned()));
    let address = address.ok_or_else(|| refusal(&Value::Null))?;

    let forked = block_on(async {
        let ask = async |path: String, body: Option<Value>| {
            let url = format!("{address}/session/{session}/{path}");
            let (status, reply) = match body {
                Some(body) => {
                    sandkeep_completion::post(&url, "application/json", body.to_string()).await?
                }
                None => sandkeep_completion::get(&url).await?,
            };
            let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
            if status.is_success() { Ok(reply) } else { Err(refusal(&reply["data"]["message"])) }
        };
        // Given a message that it lacks, it would copy the whole conversation.
        ask(format!("message/{message}"), None).await?;
        ask("fork".into(), Some(json!({ "messageID": message }))).await
    })?;
    drop(server);
    // A session works in the directory that it began in. Importing it again makes that this one.
    if *is_moved {
        let file = std::env::temp_dir().join("session.json");
        fs::write(&file, json!({ "info": forked, "messages": [] }).to_string())
            .cannot(|| "write the session")?;
        let imported = Command::new(program)
            .args(["import", "--pure"])
            .arg(file)
            .output()
            .cannot(|| format!("start {program}"))?;
        if !imported.status.success() {
            return Err(refusal(&String::from_utf8_lossy(&imported.stderr).into()));
        }
    }
    forked["id"].as_str().ok_or_else(lacking)?.parse()
}
