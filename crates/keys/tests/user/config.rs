//! What is read from the user's config, and what is refused.

use std::slice;

use sandkeep_keys::{Signer, UserAgent, login, needs};

use crate::{Home, ONLY_USER_KEY};

#[tokio::test]
async fn a_host_behind_another_host_or_a_program_is_refused() {
    let Some(home) = Home::enter() else { return };
    assert_eq!(home.host("work", "ProxyJump none").await.unwrap().host.to_string(), "git.test");
    for way in ["ProxyJump bastion.test", "ProxyCommand false"] {
        let error = home.host("work", way).await.err().unwrap();
        assert!(error.message.contains("through another host or a program"), "{error}");
    }
}

#[tokio::test]
async fn the_config_inside_serves_an_alias_and_the_address_behind_it() {
    let Some(home) = Home::enter() else { return };
    let alias = home.host("work", ONLY_USER_KEY).await.unwrap();
    assert_eq!(alias.public_keys.len(), 1);
    let common = "  IdentityFile /key\n  IdentitiesOnly yes\n  GlobalKnownHostsFile /known\n  UpdateHostKeys no\n  CheckHostIP no\n";
    let own =
        "Host work\n  HostName git.test\n  Port 22\n  User \"git\"\n  HostKeyAlias git.test\n";
    assert_eq!(
        alias.config("/known".as_ref(), &["/key".into()], slice::from_ref(&alias)),
        [format!("{own}{common}"), format!("Host git.test\n{common}")]
    );
    // An address that was granted itself keeps its own settings.
    let address = home.host("git.test", "").await.unwrap();
    assert_eq!(alias.config("/known".as_ref(), &[], &[address])[1], "");
}

#[tokio::test]
async fn a_user_with_no_key_is_told_to_load_one() {
    let Some(home) = Home::enter() else { return };
    let host = home.host("work", "IdentityFile ~/.ssh/absent").await.unwrap();
    let error = UserAgent::for_hosts(&home.programs(), &[host]).await.err().unwrap();
    assert_eq!(error.message, "no SSH agent of yours has a key");
    assert!(error.hint.unwrap().contains("ssh-add"));
}

#[tokio::test]
async fn signing_needs_a_key_and_a_program_that_no_run_can_change() {
    let Some(home) = Home::enter() else { return };
    let refusal = async |setting: &str| {
        home.sh(&format!("git config --global {setting}"));
        Signer::of(&home.programs(), &home.project()).await.err().map(|error| error.message)
    };
    assert_eq!(refusal("gpg.format ssh").await.unwrap(), "git has no key to sign with");
    assert_eq!(refusal("user.signingkey ~/.ssh/key").await, None);
    assert_eq!(refusal("gpg.ssh.program ~/bin/sign").await, None);
    assert_eq!(
        refusal("gpg.ssh.program ~/project/sign").await.unwrap(),
        format!("a run could change the signing program, {}/sign", home.project().display())
    );
}

#[tokio::test]
async fn without_a_credential_helper_the_login_is_that_of_gh() {
    let Some(home) = Home::enter() else { return };
    home.sh(r#"echo '#!/bin/sh
        test "$*" = "auth token --hostname git.test" && echo dummy' > bin/gh; chmod +x bin/gh"#);
    let found = login(&home.programs(), &"git.test:443".parse().unwrap()).await.unwrap();
    assert_eq!([found.user, found.password], ["x-access-token", "dummy"]);
    assert!(login(&home.programs(), &"other.test:443".parse().unwrap()).await.is_none());
}

#[tokio::test]
async fn only_remotes_over_ssh_need_a_key() {
    let Some(home) = Home::enter() else { return };
    home.sh(
        "cd project; git remote add a ssh://git@a.test:2222/app; git remote add b git@b.test:app
        git remote add c https://c.test/app; git remote add d ../app",
    );
    let (hosts, signs) = needs(&home.programs(), &home.project()).await;
    assert_eq!(Vec::from_iter(hosts.iter().map(ToString::to_string)), ["a.test:2222", "b.test"]);
    assert!(!signs);
}
