//! Which images a gateway's user may name.

use sandkeep_types::{Error, Result, printable, some_of};

/// The engine also has every sandbox's own images, which go by their ids and by names that start with `sandkeep-`.
pub fn check_image(name: &str, registries: &[String]) -> Result<()> {
    let (first, rest) = name.split_once('/').unwrap_or(("", name));
    let is_host =
        first.contains(['.', ':']) || first == "localhost" || first.contains(char::is_uppercase);
    let registry = if is_host { first } else { "docker.io" };
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    let is_id = name.starts_with("sha256:") || name.chars().all(|c| c.is_ascii_hexdigit());
    let shown = format!("{:.80}", printable(name));
    if is_id
        || !name.chars().all(is_plain)
        || name.contains("..")
        || rest.split('/').chain([first]).any(|part| part.starts_with("sandkeep-"))
    {
        Err(Error::not_found(format!("`{shown}` is not the name of an image"))
            .hint("give one such as python:3.13"))
    } else if !registries.iter().any(|allowed| allowed == registry) {
        Err(Error::refused(format!("{shown} is not from {}", some_of(registries)))
            .hint("the operator can list its registry under `hosted.registries` in config.yaml"))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::check_image;

    #[test]
    fn an_image_is_named_and_from_a_listed_registry() {
        let passes =
            |name| check_image(name, &["docker.io".into(), "images.test:5000".into()]).is_ok();
        for good in [
            "python:3.13",
            "team/app",
            "docker.io/library/debian",
            "images.test:5000/app@sha256:ab",
        ] {
            assert!(passes(good), "{good}");
        }
        let ids =
            ["", "3f2a", "sha256:3f2a", "sandkeep-1a2b:v1", "docker.io/library/sandkeep-1a2b"];
        for bad in ids.into_iter().chain([
            "localhost/app",
            "10.0.0.7:5000/app",
            "Host/app",
            "a/../../containers/x",
            "a?b",
        ]) {
            assert!(!passes(bad), "{bad}");
        }
    }
}
