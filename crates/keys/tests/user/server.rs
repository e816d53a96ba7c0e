//! The socket that a run has, in front of an agent that signs whatever it is asked to.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, channel};

use sandkeep_keys::{KeyServer, Signer, UserAgent, request_signature};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::{HOST_KEY, Home, ONLY_USER_KEY, USER_KEY, pair, public, strings};

const FAILURE: u8 = 5;
const LIST_KEYS: u8 = 11;
const KEY_LIST: u8 = 12;
const SIGN: u8 = 13;
const SIGNATURE: u8 = 14;
const EXTENSION: u8 = 27;
const LOGIN_REQUEST: u8 = 50;

async fn receive(stream: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u32().await? as usize];
    stream.read_exact(&mut message).await.map(|_| message)
}

/// The kind of the answer.
async fn ask(stream: &mut UnixStream, kind: u8, fields: &[u8]) -> u8 {
    stream.write_all(&strings(&[&[&[kind], fields].concat()])).await.unwrap();
    receive(stream).await.unwrap()[0]
}

fn start_agent(home: &Home) {
    let listener = UnixListener::bind(home.0.join("agent")).unwrap();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                while let Ok(request) = receive(&mut stream).await {
                    let kind = if request == [LIST_KEYS] { KEY_LIST } else { SIGNATURE };
                    stream.write_all(&strings(&[&[kind, 0, 0, 0, 1]])).await.unwrap();
                }
            });
        }
    });
}

/// Its socket, and for each use of a key the reason that it was refused.
fn serve(home: &Home, name: &str, server: KeyServer) -> (PathBuf, Receiver<Option<&'static str>>) {
    let (socket, (record, refusals)) = (home.0.join(name), channel());
    tokio::spawn(server.serve(UnixListener::bind(&socket).unwrap(), move |used| {
        record.send(used.refusal).unwrap();
        async { Ok(()) }
    }));
    (socket, refusals)
}

#[tokio::test]
async fn a_login_needs_the_hosts_proof_and_a_key_that_is_meant_for_that_host() {
    let Some(home) = Home::enter() else { return };
    start_agent(&home);
    let hosts = vec![home.host("work", ONLY_USER_KEY).await.unwrap()];
    let agent = Some(UserAgent::for_hosts(&home.programs(), &hosts).await.unwrap());
    let (socket, refusals) = serve(&home, "run", KeyServer { hosts, agent, signer: None });
    let run = &mut UnixStream::connect(socket).await.unwrap();
    let login =
        |key| strings(&[&public(key), &[strings(&[b"session"]), vec![LOGIN_REQUEST]].concat()]);

    assert_eq!(ask(run, SIGN, &login(USER_KEY)).await, FAILURE);
    assert!(refusals.try_recv().unwrap().unwrap().contains("did not show which host"));

    let proof = strings(&[b"ssh-ed25519", pair(HOST_KEY).sign(b"session").as_ref()]);
    let binding = strings(&[b"session-bind@openssh.com", &public(HOST_KEY), b"session", &proof]);
    ask(run, EXTENSION, &[binding, vec![0]].concat()).await;
    assert_eq!(ask(run, SIGN, &login(USER_KEY + 1)).await, FAILURE);
    assert!(refusals.try_recv().unwrap().unwrap().contains("does not give that key to that host"));
    assert_eq!(ask(run, SIGN, &login(USER_KEY)).await, SIGNATURE);
    assert_eq!(refusals.try_recv(), Ok(None));

    assert_eq!(ask(run, EXTENSION, &strings(&[b"unknown@a.test"])).await, FAILURE);
}

#[tokio::test]
async fn a_huge_message_ends_only_its_own_connection() {
    let Some(home) = Home::enter() else { return };
    let (socket, _) = serve(&home, "run", KeyServer::default());
    let mut greedy = UnixStream::connect(&socket).await.unwrap();
    greedy.write_u32(u32::MAX).await.unwrap();
    assert_eq!(receive(&mut greedy).await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    assert_eq!(
        ask(&mut UnixStream::connect(&socket).await.unwrap(), LIST_KEYS, b"").await,
        KEY_LIST
    );
}

#[tokio::test]
async fn only_a_run_that_may_sign_gets_a_signature_and_only_of_a_git_object() {
    let Some(home) = Home::enter() else { return };
    home.sh("ssh-keygen -q -t ed25519 -N '' -f .ssh/key
        git config --global gpg.format ssh; git config --global user.signingkey ~/.ssh/key");
    let signer = Some(Signer::of(&home.programs(), &home.project()).await.unwrap());
    let (signing, _uses) = serve(&home, "signing", KeyServer { signer, ..KeyServer::default() });
    let (plain, _refusals) = serve(&home, "plain", KeyServer::default());
    let object = |first| format!("{first} {}\nauthor a\ncommitter a\n\ntext", "a".repeat(40));

    let signature = request_signature(&signing, object("tree").as_bytes()).await.unwrap();
    assert!(signature.starts_with(b"-----BEGIN SSH SIGNATURE-----"));
    for (socket, first, why) in [
        (&plain, "tree", "this run may not sign; `--sign` allows it"),
        (&signing, "deed", "a run may sign only git's commits and tags"),
    ] {
        let error = request_signature(socket, object(first).as_bytes()).await.unwrap_err();
        assert_eq!(error.message, why);
    }
}
