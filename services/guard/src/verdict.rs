//! Judging one call. Every match is the policy's own.

use std::path::Path;

use sandkeep_agents::{CallTarget, PathUse, Script, ToolCall};
use sandkeep_policy::{
    Denial, Effect, LayerName, Method, Policy, Requester, Role, Roots, RuleRef, Section,
    ToolVerdict, Url, Verdict,
};
use sandkeep_policy_formats::Stack;
use sandkeep_protect::denial;
use sandkeep_protocol::guard::{Confined, PathAccess};
use sandkeep_types::{Error, HostPath, RelPath, Result, printable};

const MAX_COMMANDS_SHOWN: usize = 10;

#[derive(Debug)]
pub enum Ruling {
    Allow(Option<RuleRef>),
    Ask(Ask),
    Deny(Denial),
}

#[derive(Debug)]
pub struct Ask {
    pub rule: RuleRef,
    pub reason: Option<String>,
    pub commands: Vec<String>,
}

pub struct Case<'a> {
    policy: &'a Policy,
    workspace: &'a HostPath,
    roots: Roots<'a>,
    confined: Option<&'a Confined>,
    is_hosted: bool,
}

fn refusal(reason: String, hint: &str) -> Denial {
    Denial { rule: None, reason, hint: hint.to_owned(), grantable: false }
}

impl<'a> Case<'a> {
    pub fn new(
        policy: &'a Policy,
        stack: &'a Stack,
        confined: Option<&'a Confined>,
    ) -> Result<Self> {
        let workspace = stack.workspace.as_ref();
        let workspace =
            workspace.ok_or_else(|| Error::usage("a call is judged within a workspace"))?;
        let home = stack.home.as_deref().unwrap_or(Path::new("/nonexistent"));
        Ok(Self {
            policy,
            workspace,
            roots: Roots { workspace, home },
            confined,
            is_hosted: stack.hosted.is_some(),
        })
    }

    /// A deny beats an ask, so that nobody is asked in vain.
    pub fn judge(&self, call: &ToolCall) -> Ruling {
        let targets = call.targets.iter().map(|target| self.target(target));
        let urls = call.urls.iter().map(|url| self.url(url));
        match (targets.chain(urls).collect::<Result<Vec<_>, _>>(), self.tool(call)) {
            (Err(denial), _) => Ruling::Deny(denial),
            (Ok(rules), Ruling::Allow(rule)) => {
                Ruling::Allow(rule.or(rules.into_iter().flatten().next()))
            }
            (Ok(_), ruling) => ruling,
        }
    }

    fn tool(&self, call: &ToolCall) -> Ruling {
        let (none, bare) = (Script::default(), Vec::new());
        let script = call.script.as_ref().unwrap_or(&none);
        let direct = script.commands.iter().chain(script.commands.is_empty().then_some(&bare));
        let mut ruling = Ruling::Allow(None);
        for (words, is_sure) in
            direct.map(|w| (w, true)).chain(script.wrapped.iter().map(|w| (w, false)))
        {
            // Most of a wrapper's arguments are no command, and a default would stop them all.
            let counts = |rule: &RuleRef| is_sure || !rule.rule.starts_with("tools.default");
            match (self.policy.check_tool(&call.tool, words), &mut ruling) {
                (ToolVerdict::Deny(denial), _) if denial.rule.as_ref().is_none_or(counts) => {
                    return Ruling::Deny(denial);
                }
                (ToolVerdict::Ask { rule, reason }, ruling) if counts(&rule) => {
                    if !matches!(ruling, Ruling::Ask(_)) {
                        *ruling = Ruling::Ask(Ask { rule, reason, commands: Vec::new() });
                    }
                    if let Ruling::Ask(Ask { commands, .. }) = ruling
                        && commands.len() < MAX_COMMANDS_SHOWN
                        && !words.is_empty()
                    {
                        commands.push(format!("{:.200}", printable(words.join(" "))));
                    }
                }
                (ToolVerdict::Allow(rule), Ruling::Allow(first @ None)) => *first = rule,
                _ => {}
            }
        }
        match &script.unreadable {
            Some(why) if self.restricts(Section::Tools) => Ruling::Deny(refusal(
                format!("the policy has rules on commands, and this one cannot be read: {why}"),
                "write it more simply",
            )),
            _ => ruling,
        }
    }

    fn restricts(&self, section: Section) -> bool {
        let mut rules = self.policy.summary().rules.into_iter();
        rules.any(|one| {
            one.section == section && one.effect != Effect::Allow && one.role != Role::Base
        })
    }

    fn url(&self, text: &str) -> Result<Option<RuleRef>, Denial> {
        // The parser's message would quote the query.
        let url: Url = text.parse().map_err(|_| {
            refusal("that is no HTTP or HTTPS URL that can be judged".into(), "give a plain URL")
        })?;
        match self.policy.check_url(&url, Method::get(), &Requester::Any, None) {
            Verdict::Allow(rule) => Ok(Some(rule)),
            Verdict::Audit(breach) => Ok(breach.rule),
            // That is the sandbox's own loopback.
            Verdict::Deny(_) if self.confined.is_some() && url.host.is_local() => Ok(None),
            Verdict::Deny(denial) => Err(denial),
        }
    }

    fn target(
        &self,
        CallTarget { access, spelt, real }: &CallTarget,
    ) -> Result<Option<RuleRef>, Denial> {
        let writes = *access == PathUse::Write;
        let check = |path: &Path| match writes {
            true => self.policy.check_write(path, self.roots),
            false => self.policy.check_read(path, self.roots),
        };
        if let Verdict::Deny(denial @ Denial { rule: Some(_), .. }) = check(spelt) {
            return Err(denial);
        }
        let inside = RelPath::within(real, self.roots.workspace);
        if writes && !self.is_hosted && !self.confined.is_some_and(|run| run.brokered) {
            let protected = |path: &HostPath| denial(self.policy, self.workspace, path);
            protected(spelt).or_else(|| protected(real)).map_or(Ok(()), Err)?;
        }
        if matches!(access, PathUse::Search | PathUse::Find) && self.confined.is_none() {
            self.search_alone(real, *access == PathUse::Find)?;
        }
        match (check(real), self.confined) {
            // Without a sandbox the base grants nothing: there is no private copy of anything.
            (Verdict::Allow(rule), None) if inside.is_none() && rule.layer == LayerName::base() => {
                Err(self.outside(real))
            }
            (Verdict::Allow(rule), _) => Ok(Some(rule)),
            (Verdict::Deny(Denial { rule: None, .. }), None) => Err(self.outside(real)),
            (Verdict::Deny(Denial { rule: None, .. }), Some(run))
                if self.is_given(run, real, writes) =>
            {
                Ok(None)
            }
            (Verdict::Deny(denial) | Verdict::Audit(denial), _) => Err(denial),
        }
    }

    fn outside(&self, path: &Path) -> Denial {
        let [path, workspace] =
            [path, self.roots.workspace].map(|p| printable(p.as_os_str().as_encoded_bytes()));
        let hint = "a preset can grant it, under `filesystem.read` or `filesystem.write`";
        Denial {
            grantable: true,
            ..refusal(format!("{path} is outside the workspace {workspace}"), hint)
        }
    }

    /// No mount hides a denied file from a search of its directory.
    fn search_alone(&self, directory: &Path, writes: bool) -> Result<(), Denial> {
        let rules = self.policy.filesystem();
        let mut denies = rules.deny_read.iter().chain(rules.deny_write.iter().filter(|_| writes));
        match denies.find(|deny| deny.could_match_beneath(directory, self.roots)) {
            Some(deny) if directory.starts_with(self.roots.workspace) => Err(refusal(
                format!("this search could reach files that the deny of `{deny}` covers"),
                "name the file by its whole path, or a directory that has none",
            )),
            _ => Ok(()),
        }
    }

    /// Whether the run has `path` without a rule: a toolchain, a flag's grant, or its own.
    fn is_given(&self, run: &Confined, path: &Path, writes: bool) -> bool {
        let workspace = self.roots.workspace;
        if !writes && workspace.starts_with(path) {
            return true;
        }
        let holders = run.access_map.iter().filter(|(top, _)| path.starts_with(top));
        let Some((top, path_access)) = holders.max_by_key(|(top, _)| top.as_bytes().len()) else {
            return false;
        };
        // A model that names a project beside this one, or a document in the home, means the
        // host's. It should hear that it cannot have it, and not write a private file in its place.
        let first = path.strip_prefix(top).ok().and_then(|below| below.iter().next());
        let is_beside = first.is_some_and(|first| workspace.starts_with(top.join(first)));
        let is_document = first.is_some_and(|first| !first.as_encoded_bytes().starts_with(b"."));
        match path_access {
            PathAccess::Readable => !writes,
            PathAccess::Writable => true,
            PathAccess::Private => !is_beside,
            PathAccess::PrivateHome => !is_beside && !is_document,
            PathAccess::Nothing => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use sandkeep_agents::{Agent, HookEvent, Surroundings};
    use sandkeep_policy_formats::{base, compile_stack, load_unnamed};
    use sandkeep_types::{HostPath, RunId};
    use serde_json::json;

    use super::*;

    const RULES: &str = "
network_policies: {docs: {endpoints: [{host: docs.test, port: 443}]}}
filesystem: {deny_read: [secrets], deny_write: [migrations]}
tools: {ask: [{command: git push}], deny: [{command: rm -rf}, {tool: WebSearch}]}";

    /// `allow`, `ask` or `deny`: in a sandbox without a write broker, and alone.
    fn verdicts(rules: &str, tool: &str, field: &str, value: &str) -> [&'static str; 2] {
        verdicts_if(false, rules, [tool, field, value])
    }

    fn verdicts_if(brokered: bool, rules: &str, call: [&str; 3]) -> [&'static str; 2] {
        let [tool, field, value] = call;
        let path = |text: &str| HostPath::new(text).unwrap();
        let stack = Stack {
            layers: vec![base(), load_unnamed("rules", rules.as_bytes()).unwrap().layer],
            home: Some(path("/h")),
            workspace: Some(path("/h/src/app")),
            ..Stack::default()
        };
        let access_map = [
            ("/h", PathAccess::PrivateHome),
            ("/tmp", PathAccess::Private),
            ("/h/sdk", PathAccess::Readable),
        ];
        let confined = Confined {
            run: RunId([0; 8]),
            access_map: access_map.map(|(at, s)| (path(at), s)).into(),
            brokered,
        };
        let surroundings = Surroundings {
            cwd: "/h/src/app".as_ref(),
            home: None,
            resolve: &|p| p.into(),
            exists: &|_| false,
        };
        let payload = json!({ "tool_name": tool, "tool_input": { field: value } }).to_string();
        let Ok(HookEvent::Before(call)) =
            Agent::built_in("claude").unwrap().read_hook(payload.as_bytes(), &surroundings)
        else {
            panic!("{payload}")
        };
        let policy = compile_stack(&stack).unwrap();
        [Some(&confined), None].map(|run| {
            match Case::new(&policy, &stack, run).unwrap().judge(&call) {
                Ruling::Allow(_) => "allow",
                Ruling::Ask(_) => "ask",
                Ruling::Deny(_) => "deny",
            }
        })
    }

    #[test]
    fn each_kind_of_call_gets_its_verdict_confined_and_alone() {
        for (tool, field, value, expected) in [
            ("Write", "file_path", "src/a.rs", ["allow", "allow"]),
            ("Read", "file_path", "migrations/1", ["allow", "allow"]),
            ("Write", "file_path", "migrations/1", ["deny", "deny"]),
            ("Read", "file_path", "secrets/key", ["deny", "deny"]),
            ("Write", "file_path", ".envrc", ["deny", "deny"]),
            ("Write", "file_path", "sub/.git/hooks/x", ["deny", "deny"]),
            ("Read", "file_path", "/h/src/other/a", ["deny", "deny"]),
            ("Write", "file_path", "/h/notes.txt", ["deny", "deny"]),
            ("Write", "file_path", "/h/.claude/plan", ["allow", "deny"]),
            ("Write", "file_path", "/tmp/scratch", ["allow", "deny"]),
            ("Read", "file_path", "/usr/include/a.h", ["allow", "deny"]),
            ("Read", "file_path", "/h/sdk/a", ["allow", "deny"]),
            ("Write", "file_path", "/h/sdk/a", ["deny", "deny"]),
            ("Glob", "pattern", "/srv/**", ["deny", "deny"]),
            ("Grep", "path", "src", ["allow", "allow"]),
            ("Grep", "path", ".", ["allow", "deny"]),
            ("WebFetch", "url", "https://docs.test/a", ["allow", "allow"]),
            ("WebFetch", "url", "https://other.test/", ["deny", "deny"]),
            ("WebFetch", "url", "http://localhost:3000/", ["allow", "deny"]),
            ("WebFetch", "url", "file:///etc/passwd", ["deny", "deny"]),
            ("WebSearch", "query", "a", ["deny", "deny"]),
            ("Bash", "command", "git status", ["allow", "allow"]),
            ("Bash", "command", "make && env git -C x push", ["ask", "ask"]),
            ("Bash", "command", "git push; echo $(rm -rf x)", ["deny", "deny"]),
            ("Bash", "command", "echo 'open", ["deny", "deny"]),
        ] {
            assert_eq!(verdicts(RULES, tool, field, value), expected, "{tool} {value}");
        }
    }

    #[test]
    fn a_protected_path_may_be_written_only_where_a_broker_holds_it() {
        for (path, with_broker, without) in [
            (".claude/commands/ship.md", "allow", "deny"),
            (".git/config", "allow", "deny"),
            (".git/modules/a/hooks/pre-push", "allow", "deny"),
            (".claude/worktrees/x/.envrc", "allow", "deny"),
            (".claude/worktrees/x/src/a.rs", "allow", "allow"),
            (".claude/worktrees/x", "allow", "allow"),
            (".git/info/exclude", "allow", "allow"),
            ("migrations/1", "deny", "deny"),
        ] {
            let of = |brokered| verdicts_if(brokered, RULES, ["Write", "file_path", path]);
            assert_eq!([of(true), of(false)], [[with_broker, without], [without; 2]], "{path}");
        }
    }

    #[test]
    fn without_rules_on_commands_one_that_cannot_be_read_is_left_to_the_shell() {
        assert_eq!(verdicts("", "Bash", "command", "echo 'open"), ["allow", "allow"]);
    }

    #[test]
    fn an_allow_list_holds_every_command_of_a_line() {
        let rules = "tools: {default: deny, allow: [{command: timeout}, {command: make}]}";
        assert_eq!(verdicts(rules, "Bash", "command", "timeout 5 make"), ["allow", "allow"]);
        assert_eq!(verdicts(rules, "Bash", "command", "make; curl x"), ["deny", "deny"]);
    }
}
