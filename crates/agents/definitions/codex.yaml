name: codex
packages: ["@openai/codex"]
install: npm install -g @openai/codex
resume: resume --last
conversations: {format: codex, kept_in: [~/.codex], continues: [[resume, --last]], resumes: [resume]}
subcommands: [app-server, completion, debug, features, login, logout, mcp, plugin]
dialect: codex
weakness: Codex calls no hook for what it types into a program that is already running
no_prompts:
  arguments: [--dangerously-bypass-approvals-and-sandbox]
  unless: [--yolo, --full-auto, --approve-for-me, -a, --ask-for-approval, -s, --sandbox]

directory: .codex
moved_by: {variable: CODEX_HOME}
shared: [AGENTS.md, AGENTS.override.md, agents, plugins/cache, prompts, rules, skills/*]
obeyed: [config.toml, "*.config.toml", hooks.json, hooks]
env_files: [.env]
mcp: [{file: config.toml, at: [mcp_servers]}]

providers:
  - name: openai
    keys: [CODEX_API_KEY, OPENAI_API_KEY]
    url: https://api.openai.com
    url_variables: [OPENAI_BASE_URL]
login:
  arguments: [login]
  file: auth.json
  access_token: tokens/access_token
  refresh_token: tokens/refresh_token
  id_token: tokens/id_token
  api_key: OPENAI_API_KEY
  shown: [auth_mode, tokens/account_id]
  set: {last_refresh: "2100-01-01T00:00:00Z"}
  token_url: https://auth.openai.com/oauth/token
  client_id: app_EMoamEEZ73f0CkXaXp7hrann
  # The account's connectors and cloud tasks are on chatgpt.com too.
  hosts:
    - api.openai.com
    - "* chatgpt.com/backend-api/codex/**"
    - GET chatgpt.com/backend-api/wham/accounts/**
    - GET chatgpt.com/backend-api/wham/config/**
    - GET chatgpt.com/backend-api/wham/settings/**
    - GET chatgpt.com/backend-api/wham/usage

tools:
  apply_patch: {patch: [command]}
  view_image: {read: [path]}
  Bash: {shell: command, directory: "workdir?"}
  update_plan: {}
  spawn_agent: {effect: delegated}
  wait_agent: {effect: delegated}
