//! Every simple command that a line of shell would run, as far as its text tells.
//!
//! This runs in the hook and not in the guard service, so that a line which is hard to parse can
//! cost only its own call.

mod tokens;

use brush_parser::ast::{
    AndOr, Command, CommandPrefixOrSuffixItem as Item, CompoundCommand, CompoundList,
    IoFileRedirectTarget, IoRedirect, RedirectList, SimpleCommand, Word,
};
use brush_parser::word::{self, WordPiece, WordPieceWithSource};
use brush_parser::{ParserOptions, parse_tokens};

const MAX_LINE: usize = 64 << 10;
/// Of brackets, and of scripts within scripts. The parser backtracks, so depth costs dearly.
const MAX_DEPTH: usize = 12;
const MAX_FOUND_BYTES: usize = 128 << 10;
const SHELLS: [&str; 6] = ["ash", "bash", "dash", "ksh", "sh", "zsh"];
/// These run a command that is among their arguments.
const WRAPPERS: [&str; 19] = [
    "builtin", "busybox", "chrt", "command", "doas", "env", "exec", "find", "flock", "ionice",
    "nice", "nohup", "setsid", "stdbuf", "sudo", "time", "timeout", "watch", "xargs",
];

type Outcome<T = ()> = Result<T, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Script {
    /// Each with its words, unquoted. An expansion stays as it is spelt.
    pub commands: Vec<Vec<String>>,
    /// What a wrapper such as `env` or `xargs` may run. Only a rule that names one stops it.
    pub wrapped: Vec<Vec<String>>,
    /// Why those may not be all.
    pub unreadable: Option<String>,
}

impl Script {
    pub fn parse(line: &str) -> Self {
        let mut reader = Reader::default();
        let unreadable = reader.script(line).err();
        Self { unreadable, ..reader.found }
    }
}

#[derive(Default)]
struct Reader {
    found: Script,
    depth: usize,
    bytes: usize,
}

fn nesting(text: &str) -> usize {
    let depths = text.bytes().scan(0usize, |depth, byte| {
        match byte {
            b'(' | b'{' => *depth += 1,
            b')' | b'}' => *depth = depth.saturating_sub(1),
            _ => {}
        }
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}

fn brief(cause: impl ToString) -> String {
    format!("{:.200}", cause.to_string())
}

fn program(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

impl Reader {
    fn script(&mut self, text: &str) -> Outcome {
        if text.len() > MAX_LINE || self.depth + nesting(text) > MAX_DEPTH {
            return Err(format!(
                "it is over {} KiB, or nested more than {MAX_DEPTH} deep",
                MAX_LINE >> 10
            ));
        }
        let parsed = parse_tokens(&tokens::of(text)?, &ParserOptions::default());
        let lists = parsed.map_err(brief)?.complete_commands;
        self.depth += 1;
        lists.iter().try_for_each(|list| self.list(list))?;
        self.depth -= 1;
        Ok(())
    }

    fn list(&mut self, list: &CompoundList) -> Outcome {
        for item in &list.0 {
            let rest = item.0.additional.iter().map(|(AndOr::And(next) | AndOr::Or(next))| next);
            let commands = std::iter::once(&item.0.first).chain(rest).flat_map(|pipe| &pipe.seq);
            commands.into_iter().try_for_each(|command| self.command(command))?;
        }
        Ok(())
    }

    fn command(&mut self, command: &Command) -> Outcome {
        let redirects = match command {
            Command::Simple(simple) => return self.simple(simple),
            Command::Compound(compound, redirects) => {
                self.compound(compound).map(|()| redirects)?
            }
            Command::Function(function) => {
                self.compound(&function.body.0).map(|()| &function.body.1)?
            }
            Command::ExtendedTest(test, redirects) => {
                self.expansions(&test.expr.to_string()).map(|()| redirects)?
            }
        };
        let mut redirects = redirects.iter().flat_map(|RedirectList(all)| all);
        redirects.try_for_each(|redirect| self.redirect(redirect).map(drop))
    }

    fn compound(&mut self, compound: &CompoundCommand) -> Outcome {
        match compound {
            CompoundCommand::Arithmetic(sum) => self.expansions(&sum.expr.value),
            CompoundCommand::ArithmeticForClause(clause) => {
                let parts = [&clause.initializer, &clause.condition, &clause.updater];
                parts.into_iter().flatten().try_for_each(|sum| self.expansions(&sum.value))?;
                self.list(&clause.body.list)
            }
            CompoundCommand::BraceGroup(group) => self.list(&group.list),
            CompoundCommand::Subshell(subshell) => self.list(&subshell.list),
            CompoundCommand::ForClause(clause) => {
                clause.values.iter().flatten().try_for_each(|value| self.word(value).map(drop))?;
                self.list(&clause.body.list)
            }
            CompoundCommand::CaseClause(clause) => {
                let patterns = clause.cases.iter().flat_map(|case| &case.patterns);
                patterns.chain([&clause.value]).try_for_each(|word| self.word(word).map(drop))?;
                clause.cases.iter().flat_map(|case| &case.cmd).try_for_each(|list| self.list(list))
            }
            CompoundCommand::IfClause(clause) => {
                let elses = clause.elses.iter().flatten();
                let elses = elses.flat_map(|other| other.condition.iter().chain([&other.body]));
                [&clause.condition, &clause.then]
                    .into_iter()
                    .chain(elses)
                    .try_for_each(|l| self.list(l))
            }
            CompoundCommand::WhileClause(clause) | CompoundCommand::UntilClause(clause) => {
                self.list(&clause.0).and_then(|()| self.list(&clause.1.list))
            }
            CompoundCommand::Coprocess(coprocess) => self.command(&coprocess.body),
        }
    }

    fn simple(&mut self, simple: &SimpleCommand) -> Outcome {
        let (mut words, mut input) = (Vec::new(), None);
        for item in simple.prefix.iter().flat_map(|prefix| &prefix.0) {
            self.item(item, &mut input)?;
        }
        words.extend(simple.word_or_name.as_ref().map(|name| self.word(name)).transpose()?);
        for item in simple.suffix.iter().flat_map(|suffix| &suffix.0) {
            words.extend(self.item(item, &mut input)?);
        }
        let Some(first) = words.first() else { return Ok(()) };
        let wraps = WRAPPERS.contains(&program(first));
        for start in 0..if wraps { words.len() } else { 1 } {
            let [name, arguments @ ..] = &words[start..] else { continue };
            if start > 0 && name.starts_with('-') {
                continue;
            }
            self.bytes += words[start..].iter().map(|word| word.len() + 4).sum::<usize>();
            if self.bytes > MAX_FOUND_BYTES {
                return Err("it has too many commands".into());
            }
            let list = if start == 0 { &mut self.found.commands } else { &mut self.found.wrapped };
            list.push(words[start..].to_vec());
            self.inner_script(program(name), arguments, input.as_deref())?;
        }
        Ok(())
    }

    fn inner_script(
        &mut self,
        program: &str,
        arguments: &[String],
        input: Option<&str>,
    ) -> Outcome {
        let is_c =
            |word: &&String| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
        match program {
            "trap" => arguments
                .iter()
                .find(|word| !word.starts_with('-'))
                .map_or(Ok(()), |text| self.script(text)),
            "eval" => self.script(&arguments.join(" ")),
            _ if SHELLS.contains(&program) => {
                let after_c = arguments.iter().skip_while(|word| !is_c(word)).collect::<Vec<_>>();
                let is_script = |pair: &&[&String]| !pair[1].starts_with('-') && pair[0] != "-o";
                let text = after_c.windows(2).find(is_script).map(|pair| pair[1].as_str());
                text.or(input).map_or(Ok(()), |text| self.script(text))
            }
            _ => Ok(()),
        }
    }

    /// Gives the item's word, if it is one, and notes what it gives the command to read.
    fn item(&mut self, item: &Item, input: &mut Option<String>) -> Outcome<Option<String>> {
        match item {
            Item::Word(word) | Item::AssignmentWord(_, word) => return self.word(word).map(Some),
            Item::IoRedirect(redirect) => *input = self.redirect(redirect)?.or(input.take()),
            Item::ProcessSubstitution(_, subshell) => self.list(&subshell.list)?,
        }
        Ok(None)
    }

    /// Gives the text of a here-document or here-string.
    fn redirect(&mut self, redirect: &IoRedirect) -> Outcome<Option<String>> {
        use IoFileRedirectTarget::{Duplicate, Fd, Filename, ProcessSubstitution};
        match redirect {
            IoRedirect::File(.., Filename(word) | Duplicate(word))
            | IoRedirect::OutputAndError(word, _) => self.word(word).map(|_| None),
            IoRedirect::File(.., Fd(_)) => Ok(None),
            IoRedirect::File(.., ProcessSubstitution(_, inner)) => {
                self.list(&inner.list).map(|()| None)
            }
            IoRedirect::HereString(_, word) => self.word(word).map(Some),
            IoRedirect::HereDocument(_, here) => {
                if here.requires_expansion {
                    self.expansions(&here.doc.value)?;
                }
                Ok(Some(here.doc.value.clone()))
            }
        }
    }

    fn word(&mut self, word: &Word) -> Outcome<String> {
        let pieces = word::parse(&word.value, &ParserOptions::default());
        self.pieces(&word.value, &pieces.map_err(|_| "a word cannot be parsed")?)
    }

    /// For text in which quotes hide no substitution.
    fn expansions(&mut self, text: &str) -> Outcome {
        if !text.contains("$(") && !text.contains('`') {
            return Ok(());
        }
        let pieces = word::parse_heredoc(text, &ParserOptions::default());
        self.pieces(text, &pieces.map_err(|_| "an expansion cannot be parsed")?).map(drop)
    }

    fn pieces(&mut self, source: &str, pieces: &[WordPieceWithSource]) -> Outcome<String> {
        let mut text = String::new();
        for WordPieceWithSource { piece, start_index, end_index } in pieces {
            let spelt = source.get(*start_index..*end_index).unwrap_or_default();
            match piece {
                WordPiece::Text(plain)
                | WordPiece::SingleQuotedText(plain)
                | WordPiece::AnsiCQuotedText(plain) => text += plain,
                WordPiece::EscapeSequence(escape) => {
                    text += escape.strip_prefix('\\').unwrap_or(escape)
                }
                WordPiece::DoubleQuotedSequence(inner)
                | WordPiece::GettextDoubleQuotedSequence(inner) => {
                    text += &self.pieces(source, inner)?
                }
                WordPiece::CommandSubstitution(inner)
                | WordPiece::BackquotedCommandSubstitution(inner) => {
                    self.script(inner)?;
                    text += spelt;
                }
                // Without its `$`, so that only what lies within is read again.
                _ => {
                    self.expansions(spelt.get(1..).unwrap_or_default())?;
                    text += spelt;
                }
            }
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(line: &str, command: &str) -> bool {
        let script = Script::parse(line);
        assert_eq!(script.unreadable, None, "{line}");
        script.commands.iter().chain(&script.wrapped).any(|words| words.join(" ") == command)
    }

    #[test]
    fn a_command_is_found_wherever_the_shell_would_run_it() {
        for line in [
            "a && git push | b",
            "X=1 'gi't \"pu\"\\sh > out",
            "echo \"$(git push)\" `c`",
            "if a; then for x in 1; do (git push); done; fi",
            "f() { git push; }",
            "cat <(git push)",
            "cat <<E\n$(git push)\nE",
            "echo ${x:-$(git push)} $((1 + 2))",
            "[[ -n $(git push) ]]",
            "bash -lc 'eval git push'",
            "sh <<'E'\ngit push\nE",
            "env A=1 timeout 5 sh -c 'git push'",
            "bash -c -o pipefail 'git push'",
            "trap 'git push' EXIT",
            "echo | xargs -n1 git push",
            "(( $(git push) + 1 ))",
            "for ((i = $(git push); i < 1; i++)); do :; done",
            "for ((i = 0; i < 1; i++)); do git push; done",
            "case $(git push) in a) ;; esac",
            "case a in $(git push)) ;; esac",
            "case a in a) git push ;; esac",
            "while git push; do :; done",
            "until a; do git push; done",
            "coproc git push",
            "a 2>&1 > >(git push)",
            "cat <<< $(git push)",
            "sh <<< 'git push'",
            "cat <<E > $(git push)\na\nE",
            "cat <<E é\"${a:-$(git  push)}\"/b ${c}\nE\n",
            "cat <<E > ${a}/b && git push\nE",
            "git push <<'' ",
        ] {
            assert!(runs(line, "git push"), "{line}");
        }
    }

    #[test]
    fn text_is_not_a_command() {
        for line in
            ["echo 'git push'", "a # git push", "cat <<'E'\n$(git push)\nE", "b '$(git push)'"]
        {
            assert!(!runs(line, "git push"), "{line}");
        }
    }

    #[test]
    fn a_line_that_cannot_be_read_says_so() {
        for line in ["echo 'open", "if a; then", &"$(".repeat(500), &"eval ".repeat(40)] {
            assert!(Script::parse(line).unreadable.is_some(), "{line}");
        }
    }

    #[test]
    fn an_expansion_left_open_before_a_here_document_hides_no_command() {
        for open in ["${c", "$(c", "$[c", "$((c", "${c}${d", "$(c)$(d", "${c${d}", "$(c $(d) $(e)"]
        {
            for line in ["a <<E @\nE", "a <<E @\nE\n", "a <<'' @", "a <<E <<F @\nE\nF"] {
                let Script { commands, unreadable, .. } = Script::parse(&line.replace('@', open));
                let has_a = commands.iter().any(|words| words[0] == "a");
                assert!(has_a || unreadable.is_some(), "{line} {open}");
            }
        }
        assert!(Script::parse("a <<E ${c\nE").unreadable.is_some());
    }

    #[test]
    fn a_huge_number_is_unreadable_only_where_the_shell_takes_it_for_one() {
        let with = |line: &str| line.replace('N', &"9".repeat(30));
        for line in ["a N>b", "a $(b N<c)", "a 9\\\nN>b", "cd ~N", "cd ~-N/a", "a ${b:-~+N}"] {
            assert!(Script::parse(&with(line)).unreadable.is_some(), "{line}");
        }
        for line in ["a N >b", "a '<t>N</t>' 2>b", "a N|b", "cd ~ ~+ ~- ~1 ~/N"] {
            assert_eq!(Script::parse(&with(line)).unreadable, None, "{line}");
        }
    }
}
