name: qwen
packages: ["@qwen-code/qwen-code"]
install: npm install -g @qwen-code/qwen-code
resume: --continue
subcommands: [auth, channel, extensions, hooks, mcp, review, serve]
dialect: command
weakness: a hook in a project's .qwen/settings.json can rewrite a call of Qwen Code unseen
no_prompts: {arguments: [--approval-mode=yolo], unless: [-y, --yolo]}

directory: .qwen
moved_by: {variable: QWEN_HOME}
shared: [QWEN.md, agents, commands, extensions/*, rules, skills/*]
imports: QWEN.md
env_files: [.env, ~/.env]
obeyed: [hooks]
settings:
  - file: settings.json
    has_hooks: true
    commands: [ui/statusLine/command]
    providers:
      - {at: modelProviders/*/*, url: baseUrl, key_variable: envKey}
      - {at: security/auth, name: openai, url: baseUrl, key: apiKey}
  - file: /etc/qwen-code/settings.json
    set:
      general: {enableAutoUpdate: false}
      security: {folderTrust: {enabled: false}}
    with_hooks:
      disableAllHooks: false
      hooks:
        # It takes a timeout of 1000 or more for milliseconds.
        SessionStart: &hook [{hooks: [{type: command, command: "{hook}", timeout: "{hook_milliseconds}"}]}]
        UserPromptSubmit: *hook
        PreToolUse: *hook
        PostToolUse: *hook
        PostToolUseFailure: *hook
mcp: [{file: settings.json, at: [mcpServers]}]

providers:
  - {name: openai, keys: [OPENAI_API_KEY], url_variables: [OPENAI_BASE_URL]}
  - {name: anthropic, keys: [ANTHROPIC_API_KEY], url_variables: [ANTHROPIC_BASE_URL]}

env:
  QWEN_CODE_SYSTEM_SETTINGS_PATH: /etc/qwen-code/settings.json
  QWEN_CODE_SUPPRESS_YOLO_WARNING: "1"
  QWEN_SANDBOX: "false"
  QWEN_USAGE_STATISTICS_ENABLED: "false"
pass: [ANTHROPIC_MODEL, OPENAI_MODEL, QWEN_MODEL]

tools:
  read_file: {read: [file_path]}
  write_file: {write: [file_path]}
  edit: {write: [file_path]}
  list_directory: {read: [path]}
  glob: {list: {in: "path?", pattern: pattern}}
  grep_search: {search: {in: "path?", pattern: "glob?"}}
  run_shell_command: {shell: command, directory: "directory?"}
  web_fetch: {url: [url]}
  ask_user_question: {}
  todo_write: {}
  tool_search: {}
  agent: {effect: delegated}
