name: gemini
packages: ["@google/gemini-cli"]
install: npm install -g @google/gemini-cli
resume: --resume latest
conversations:
  format: gemini
  kept_in: [tmp]
  continues: [[--resume, latest], [-r, latest], [--resume=latest], [--resume, ""], [-r, ""]]
  resumes: [--resume]
  selects: [-r, --session-id]
subcommands: [mcp, extensions, extension, skills, skill, hooks, hook, gemma, models]
dialect: gemini
weakness: >-
  Gemini CLI takes managed settings only from root, so settings that a run writes to .gemini can
  switch its hooks off if it restarts within that run
no_prompts: {arguments: [--approval-mode=yolo], unless: [-y, --yolo]}

directory: .gemini
moved_by: {variable: GEMINI_CLI_HOME, adds: .gemini}
shared: [GEMINI.md, agents, commands, extensions/*, policies, skills/*]
imports: GEMINI.md
env_files: [.env, ~/.env]
obeyed: [hooks]
mcp: [{file: settings.json, at: [mcpServers]}]

providers:
  - name: google
    keys: [GEMINI_API_KEY]
    url: https://generativelanguage.googleapis.com
    url_variables: [GOOGLE_GEMINI_BASE_URL]
login:
  note: >-
    Gemini CLI has not taken personal Google accounts since June 2026; with one, export GEMINI_API_KEY instead.
    It has no command to log in: sign in at its prompt, then type /quit
  file: oauth_creds.json
  access_token: access_token
  refresh_token: refresh_token
  expires_at: expiry_date
  shown: [scope, token_type]
  token_url: https://oauth2.googleapis.com/token
  form_encoded: true
  client_in_program: {id: OAUTH_CLIENT_ID, secret: OAUTH_CLIENT_SECRET}
  # The token is good for all of Google Cloud.
  hosts:
    - cloudcode-pa.googleapis.com
    - POST oauth2.googleapis.com/tokeninfo
    - GET www.googleapis.com/oauth2/v2/userinfo

# A project's `.env` can set only the variables that are not set yet.
env:
  GEMINI_CLI_HOME: "{home}"
  GEMINI_CLI_SYSTEM_SETTINGS_PATH: /run/sandkeep-agent/none.json
  GEMINI_CLI_SYSTEM_DEFAULTS_PATH: /run/sandkeep-agent/none.json
  GEMINI_CLI_TRUST_WORKSPACE: "true"
  GEMINI_RESTRICTED_MODE: "false"
  GEMINI_SANDBOX: "false"
  GEMINI_TELEMETRY_ENABLED: "false"
pass: [GEMINI_MODEL, GOOGLE_CLOUD_PROJECT]

trims_paths: true
tools:
  read_file: {read: [file_path]}
  write_file: {write: [file_path]}
  replace: {write: [file_path], finds: true}
  list_directory: {read: [dir_path]}
  glob: {list: {in: "dir_path?", pattern: pattern}}
  grep_search: &searches {search: {in: "dir_path?", pattern: "include_pattern?"}}
  search_file_content: *searches
  read_many_files: {search: {pattern: "include?"}}
  run_shell_command: {shell: command, directory: "dir_path?"}
  web_fetch: {urls_in: ["prompt?", "url?"]}
  google_web_search: {}
  write_todos: {}
  invoke_agent: {effect: delegated}
