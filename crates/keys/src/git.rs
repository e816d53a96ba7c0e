//! What the user's own git would use in a project.

use std::path::Path;

use sandkeep_policy::Destination;

use crate::program::{Programs, text};

pub struct Login {
    pub user: String,
    pub password: String,
}

/// A key of git's config in `directory`, with `~` expanded.
pub(crate) async fn setting(programs: &Programs, directory: &Path, key: &str) -> Option<String> {
    let value = text(
        programs.command("git").args(["config", "--path", "--get", key]).current_dir(directory),
        b"",
    )
    .await
    .ok()?;
    Some(value.trim_end().to_owned()).filter(|value| !value.is_empty())
}

/// From the credential helpers of git's global config, or else from `gh`.
pub async fn login(programs: &Programs, to: &Destination) -> Option<Login> {
    let authority = to.to_string();
    let host = authority.strip_suffix(":443").unwrap_or(&authority);
    let mut git = programs.command("git");
    git.args(["-c", "core.askPass=", "-c", "credential.interactive=false", "credential", "fill"]);
    git.env_remove("GIT_ASKPASS").env_remove("SSH_ASKPASS");
    if let Ok(answer) = text(&mut git, format!("protocol=https\nhost={host}\n\n").as_bytes()).await
    {
        let field =
            |name: &str| Some(answer.lines().find_map(|line| line.strip_prefix(name))?.to_owned());
        return Some(Login::new(field("username=")?, field("password=")?));
    }
    let token =
        text(programs.command("gh").args(["auth", "token", "--hostname", host]), b"").await.ok()?;
    Some(Login::of_token(token.trim()))
}

/// The SSH hosts of the repository's remotes, and whether git signs its commits there.
pub async fn needs(programs: &Programs, workspace: &Path) -> (Vec<Destination>, bool) {
    let git = async |words: &[&str]| {
        text(programs.command("git").args(words).current_dir(workspace), b"")
            .await
            .unwrap_or_default()
    };
    let mut hosts = Vec::new();
    for host in git(&["remote", "-v"])
        .await
        .lines()
        .filter_map(|line| ssh_host(line.split_whitespace().nth(1)?))
    {
        hosts.extend((!hosts.contains(&host)).then_some(host));
    }
    (hosts, git(&["config", "--bool", "commit.gpgsign"]).await.trim() == "true")
}

fn ssh_host(url: &str) -> Option<Destination> {
    let authority = match url.split_once("://") {
        Some((scheme, rest)) => rest.split('/').next().filter(|_| scheme.contains("ssh"))?,
        None => url.split_once(':').filter(|(host, _)| !host.contains('/'))?.0,
    };
    authority.rsplit('@').next()?.parse().ok().filter(|to: &Destination| to.host.exact().is_some())
}

impl Login {
    /// A run learns the name, so a token that is stored as the name becomes the password.
    fn new(user: String, password: String) -> Self {
        let is_token = ["ghp_", "gho_", "ghu_", "ghs_", "github_pat_", "glpat-"]
            .iter()
            .any(|start| user.starts_with(start));
        match is_token || matches!(&*password, "" | "x-oauth-basic") {
            true => Self::of_token(&user),
            false => Self { user, password },
        }
    }

    /// GitHub and GitLab take any name beside a token.
    pub fn of_token(token: &str) -> Self {
        Self { user: "x-access-token".into(), password: token.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_never_the_name() {
        for (user, password) in
            [("hush", "x-oauth-basic"), ("hush", ""), ("ghp_hush", "x"), ("me", "hush")]
        {
            let login = Login::new(user.into(), password.into());
            assert!(login.password.contains("hush") && !login.user.contains("hush"), "{user}");
        }
    }
}
