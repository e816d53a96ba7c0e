name: claude
packages: ["@anthropic-ai/claude-code", "@agentclientprotocol/claude-agent-acp"]
programs: [claude, claude-agent-acp]
install: npm install -g @anthropic-ai/claude-code
resume: --continue
conversations: {format: claude, kept_in: [projects], continues: [[--continue], [-c]], resumes: [--resume], selects: [-r, --session-id]}
subcommands: [auth, doctor, install, mcp, plugin, setup-token, update]
dialect: claude
weakness: >-
  Claude Code prefers an organisation's server-managed settings to the file that has its hooks,
  unless they set managedSourcesBehavior to merge

directory: .claude
moved_by: {variable: CLAUDE_CONFIG_DIR}
shared: [CLAUDE.md, agents, commands, keybindings.json, output-styles, plugins/cache,
         plugins/installed_plugins.json, plugins/known_marketplaces.json, plugins/marketplaces, rules, skills/*]
imports: CLAUDE.md
obeyed: [settings.json, settings.local.json, hooks]
mcp:
  - {file: ../.claude.json, at: [mcpServers]}
  - {file: ../.claude.json, at: [projects, "{workspace}", mcpServers]}
  - {file: "{workspace}/.mcp.json", at: [mcpServers]}

providers:
  - name: anthropic
    keys: [ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN, CLAUDE_CODE_OAUTH_TOKEN]
    url: https://api.anthropic.com
    url_variables: [ANTHROPIC_BASE_URL]
login:
  arguments: [auth, login]
  file: .credentials.json
  access_token: claudeAiOauth/accessToken
  refresh_token: claudeAiOauth/refreshToken
  expires_at: claudeAiOauth/expiresAt
  shown: [claudeAiOauth/scopes, claudeAiOauth/subscriptionType, claudeAiOauth/rateLimitTier]
  token_url: https://platform.claude.com/v1/oauth/token
  client_id: 9d1c250a-e61b-44d9-88ed-5944d1962f5e
  # The same token could also make API keys, and reach the account's connectors and sessions.
  hosts:
    - POST api.anthropic.com/v1/messages
    - POST api.anthropic.com/v1/messages/count_tokens
    - GET api.anthropic.com/v1/models
    - GET api.anthropic.com/v1/models/*
    - GET api.anthropic.com/api/**

env:
  IS_SANDBOX: "1"
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"
  CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL: "1"
  DISABLE_AUTOUPDATER: "1"
  DISABLE_INSTALLATION_CHECKS: "1"
pass: [ANTHROPIC_MODEL, ANTHROPIC_SMALL_FAST_MODEL, ANTHROPIC_DEFAULT_*, CLAUDE_CODE_MAX_RETRIES,
       CLAUDE_CODE_SUBAGENT_MODEL, CLAUDE_CODE_EFFORT_LEVEL]

tools:
  Read: {read: [file_path]}
  Write: {write: [file_path]}
  Edit: {write: [file_path]}
  MultiEdit: {write: [file_path]}
  NotebookEdit: {write: [notebook_path]}
  Glob: {list: {in: "path?", pattern: pattern}}
  Grep: {search: {in: "path?", pattern: "glob?"}}
  Bash: {shell: command}
  Monitor: {url: ["ws/url?"], shell: "command?"}
  Artifact: &publishes
    {read: ["file_paths?", "file_path?", "local_path?", "scriptPath?"], write: ["out_dir?"], effect: anything}
  Projects: *publishes
  Workflow: *publishes
  EnterWorktree: {write: ["path?"], effect: anything}
  WebFetch: {url: [url]}
  WebSearch: {}
  ToolSearch: {}
  TodoWrite: {}
  AskUserQuestion: {}
  Agent: {effect: delegated}
  Task: {effect: delegated}
