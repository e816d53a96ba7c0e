//! Recognising an agent in a command, also behind a program that only starts another.

use std::ffi::OsString;
use std::path::Path;

use crate::Agent;
use crate::launch::has_option;

/// Programs that fetch a package from npm and run it.
const LAUNCHERS: [&str; 3] = ["npx", "bunx", "pnpx"];

const SHELLS: [&str; 6] = ["bash", "dash", "fish", "ksh", "sh", "zsh"];

/// The programs and packages that speak ACP when they are given `--acp` or `acp`.
const ACP_AGENTS: [&str; 12] = [
    "@github/copilot",
    "@google/gemini-cli",
    "@qwen-code/qwen-code",
    "cline",
    "cursor-agent",
    "gemini",
    "goose",
    "kimi",
    "kiro-cli",
    "opencode",
    "opencode-ai",
    "qwen",
];

/// A program that runs the command which follows its own arguments.
struct Wrapper {
    name: &'static str,
    /// Its options that take the next word as their value.
    valued: &'static [&'static str],
    /// How many words it takes after its options.
    operands: usize,
}

const WRAPPERS: [Wrapper; 8] = [
    Wrapper { name: "env", valued: &["-u", "--unset"], operands: 0 },
    Wrapper { name: "ionice", valued: &["-c", "--class", "-n", "--classdata"], operands: 0 },
    Wrapper { name: "nice", valued: &["-n", "--adjustment"], operands: 0 },
    Wrapper { name: "nohup", valued: &[], operands: 0 },
    Wrapper { name: "setsid", valued: &[], operands: 0 },
    Wrapper { name: "stdbuf", valued: &["-i", "-o", "-e"], operands: 0 },
    Wrapper { name: "time", valued: &["-f", "--format", "-o", "--output"], operands: 0 },
    Wrapper { name: "timeout", valued: &["-k", "--kill-after", "-s", "--signal"], operands: 1 },
];

/// Where in a command an agent is named.
#[derive(Clone, Debug)]
pub struct Invocation<'a> {
    pub agent: &'a Agent,
    /// The index of the agent's program, or of the launcher that fetches it.
    pub program: usize,
    /// The index of the agent's first argument.
    pub arguments: usize,
    /// What `env` sets or unsets for it.
    pub variables: Vec<(String, Option<String>)>,
}

/// The program that a command comes down to, whatever it is.
struct Program {
    /// Its file's name, or for a launcher the package's, with no version.
    name: String,
    at: usize,
    arguments: usize,
    variables: Vec<(String, Option<String>)>,
}

impl Program {
    fn of(argv: &[OsString]) -> Option<Self> {
        let words: Vec<_> = argv.iter().map(|word| word.to_string_lossy()).collect();
        let name_at = |at: usize| Path::new(argv.get(at)?).file_name()?.to_str();
        let (mut at, mut variables) = (0, Vec::new());
        while let Some(wrapper) = WRAPPERS.iter().find(|it| Some(it.name) == name_at(at)) {
            let is_env = wrapper.name == "env";
            at += 1;
            while let Some(word) = words.get(at) {
                if wrapper.valued.contains(&&**word) {
                    at += 1;
                    variables
                        .extend(words.get(at).filter(|_| is_env).map(|it| (it.to_string(), None)));
                } else if word.starts_with('-') {
                    // Env's other options would drop the agent's variables, or move its directory.
                    (!is_env || word == "--").then_some(())?;
                } else if let Some((name, value)) = word.split_once('=').filter(|_| is_env) {
                    variables.push((name.into(), Some(value.into())));
                } else {
                    break;
                }
                at += 1;
            }
            at += wrapper.operands;
        }
        let name = name_at(at)?;
        if !LAUNCHERS.contains(&name) {
            return Some(Self { name: name.into(), at, arguments: at + 1, variables });
        }
        let mut rest = words.iter().enumerate().skip(at + 1);
        let (package, word) = rest.find(|(_, word)| !word.starts_with('-'))?;
        let name = word.rsplit_once('@').map(|(name, _)| name).filter(|name| !name.is_empty());
        Some(Self { name: name.unwrap_or(word).into(), at, arguments: package + 1, variables })
    }

    /// `package` is `[@SCOPE/]NAME`, and its program has that name.
    fn is(&self, package: &str) -> bool {
        self.name == package || package.rsplit('/').next() == Some(&self.name)
    }
}

/// Whether a command starts a known agent that then speaks ACP to an editor.
pub fn speaks_acp(argv: &[OsString]) -> bool {
    let Some(program) = Program::of(argv) else { return false };
    let arguments = &argv[program.arguments..];
    program.name.ends_with("-acp")
        || ACP_AGENTS.iter().any(|name| program.is(name))
            && (has_option(arguments, &["--acp", "--experimental-acp"])
                || arguments.first().is_some_and(|word| word == "acp"))
}

/// Whether a command is a shell that takes its commands from the user, or one whose command names `agent`.
pub fn may_start(argv: &[OsString], agent: &Agent) -> bool {
    let Some(shell) = Program::of(argv).filter(|it| SHELLS.contains(&&*it.name)) else {
        return false;
    };
    let arguments = argv[shell.arguments..].iter().map(|word| word.to_string_lossy());
    let operands = Vec::from_iter(arguments.filter(|word| !word.starts_with('-')));
    let is_name = |c: char| c.is_alphanumeric() || "-_./=".contains(c);
    operands.is_empty()
        || operands.iter().any(|it| it.split(|c| !is_name(c)).any(|word| word == agent.program()))
}

impl<'a> Invocation<'a> {
    /// Of two agents with one program, it is the later.
    pub fn of(argv: &[OsString], agents: &'a [Agent]) -> Option<Self> {
        let program = Program::of(argv)?;
        let is_named = |agent: &&Agent| {
            program.name == agent.program()
                || agent.programs.iter().chain(&agent.packages).any(|it| *it == program.name)
        };
        let agent = agents.iter().rev().find(is_named)?;
        let Program { at, arguments, variables, .. } = program;
        Some(Self { agent, program: at, arguments, variables })
    }

    /// A launcher fetches the agent.
    pub fn is_fetched(&self) -> bool {
        self.arguments > self.program + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(command: &str) -> Option<Invocation<'static>> {
        Invocation::of(
            &Vec::from_iter(command.split_whitespace().map(Into::into)),
            Agent::all_built_in().unwrap().leak(),
        )
    }

    #[test]
    fn a_shell_may_start_an_agent_if_the_user_types_in_it_or_its_command_names_one() {
        let claude = Agent::built_in("claude").unwrap();
        let may =
            |words: &[&str]| may_start(&Vec::from_iter(words.iter().map(Into::into)), &claude);
        assert!(
            may(&["bash"]) && may(&["/bin/zsh", "-l"]) && may(&["sh", "-c", "cd a&&claude -p go"])
        );
        assert!(
            !may(&["sh", "-c", "ls ~/.claude"])
                && !may(&["bash", "a.sh"])
                && !may(&["make", "claude"])
        );
    }

    #[test]
    fn a_command_that_speaks_acp_is_told_from_one_that_mentions_it() {
        let speaks =
            |command: &str| speaks_acp(&Vec::from_iter(command.split(' ').map(Into::into)));
        for command in
            ["env A=1 gemini --acp", "npx -y @agentclientprotocol/codex-acp@1", "opencode acp"]
        {
            assert!(speaks(command), "{command}");
        }
        for command in ["gemini -p acp", "grep -e --acp", "cargo test -p some-acp", "ls acp"] {
            assert!(!speaks(command), "{command}");
        }
    }

    #[test]
    fn an_agent_is_known_by_its_file_name_or_its_package_behind_any_wrappers() {
        for (command, expected) in [
            ("claude -p x", Some(("claude", 0, 1))),
            ("./bin/codex exec", Some(("codex", 0, 1))),
            ("npx -y @google/gemini-cli@latest -p x", Some(("gemini", 0, 3))),
            ("/usr/bin/env A=1 claude", Some(("claude", 2, 3))),
            ("timeout -s INT 10m nice -n 5 npx codex", Some(("codex", 7, 9))),
            ("timeout claude true", None),
            ("env -u claude true", None),
            ("env -i claude", None),
            ("env -u", None),
            ("npx @openai/codex-sdk", None),
            ("echo claude", None),
            ("", None),
        ] {
            assert_eq!(
                of(command).map(|it| (it.agent.name.as_str(), it.program, it.arguments)),
                expected,
                "{command}"
            );
        }
        let variables = of("env -u A B=1=2 claude C=3").unwrap().variables;
        assert_eq!(variables, [("A".into(), None), ("B".into(), Some("1=2".into()))]);
    }
}
