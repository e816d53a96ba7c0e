name: copilot
packages: ["@github/copilot"]
install: npm install -g @github/copilot
resume: --continue
subcommands: [completion, help, login, mcp, plugin, update, version]
dialect: command
weakness: >-
  Copilot CLI takes managed hooks only from root, so a project's disableAllHooks switches its hooks off,
  and another hook can rewrite a call unseen
no_prompts: {env: {COPILOT_ALLOW_ALL: "true"}, arguments: [--allow-all], unless: [--yolo, --allow-tool, --allow-all-tools]}

directory: .copilot
moved_by: {variable: COPILOT_HOME}
shared: [agents, copilot-instructions.md, hooks/*, instructions, skills/*]
hook_files: [hooks/*.json, "{workspace}/.github/hooks/*.json"]
settings:
  - file: settings.json
    paths: [skillDirectories]
    commands: [hooks/*/*/bash, statusLine/command]
    with_hooks: {disableAllHooks: false}
  - file: mcp-config.json
  - file: hooks/sandkeep.json
    with_hooks:
      version: 1
      hooks:
        SessionStart: &hook [{type: command, bash: "{hook}", timeoutSec: "{hook_seconds}"}]
        UserPromptSubmit: *hook
        PreToolUse: *hook
        PostToolUse: *hook
        PostToolUseFailure: *hook
mcp: [{file: mcp-config.json, at: [mcpServers]}]

providers:
  - name: own
    keys: [COPILOT_PROVIDER_API_KEY, COPILOT_PROVIDER_BEARER_TOKEN]
    url_variables: [COPILOT_PROVIDER_BASE_URL]
    excludes_later: true
    # Otherwise it asks GitHub for its releases at each start.
    env: {COPILOT_OFFLINE: "true"}
    lacks: its web tools (`--env COPILOT_OFFLINE=false` brings them back)
  # Not GH_TOKEN or GITHUB_TOKEN, which users export for other tools.
  - name: github
    keys: [COPILOT_GITHUB_TOKEN]
    key_prefixes: [github_pat_, gho_, ghu_]
    url: https://api.githubcopilot.com
    hosts:
      - api.individual.githubcopilot.com
      - api.business.githubcopilot.com
      - api.enterprise.githubcopilot.com
      - GET api.github.com/user
      - GET api.github.com/repos/github/copilot-cli/releases
      - GET api.github.com/copilot_internal/**

env: {COPILOT_AUTO_UPDATE: "false"}
pass: [COPILOT_MODEL, COPILOT_OFFLINE, COPILOT_PROVIDER_*]

# With events named as above, it gives its tools Claude's names.
tools:
  Read: {read: [path]}
  Write: {write: [path]}
  Edit: {write: ["path?"], patch: ["?", "input?", "patch?"]}
  Glob: {list: {in: "paths?", pattern: pattern}}
  Grep: {search: {in: "paths?", pattern: "glob?"}}
  Bash: {shell: command}
  WebFetch: {url: [url]}
  AskUserQuestion: {}
  report_intent: {}
  Agent: {effect: delegated}
  Task: {effect: delegated}
