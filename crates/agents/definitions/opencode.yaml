name: opencode
packages: [opencode-ai]
install: npm install -g opencode-ai
resume: --continue
conversations: {format: opencode, kept_in: [~/.local/share/opencode], continues: [[--continue], [-c]], resumes: [--session], selects: [-s]}
subcommands: [agent, auth, completion, db, debug, export, import, mcp, models, providers, session, stats]
dialect: opencode
weakness: OpenCode loads no plugin with --pure, and so makes no step for each call

directory: .config/opencode
moved_by: {variable: XDG_CONFIG_HOME, adds: opencode}
shared: [AGENTS.md, agent, agents, command, commands, modes, node_modules, package.json, package-lock.json,
         plugin, plugins, skill/*, skills/*, themes, tool, tools, tui.json, ~/.claude/CLAUDE.md, ~/.claude/skills/*]
settings:
  - file: opencode.json
    providers: &own [{at: provider/*, url: options/baseURL, key: options/apiKey}]
    paths: &paths [instructions, plugin, skills/paths]
    texts: &texts [agent/*/prompt, mode/*/prompt, command/*/template]
    commands: &commands [formatter/*/command, lsp/*/command]
  - {file: opencode.jsonc, providers: *own, paths: *paths, texts: *texts, commands: *commands}
  - {file: config.json, providers: *own, paths: *paths, texts: *texts, commands: *commands}
  - {file: ~/.local/share/opencode/auth.json, providers: [{at: "*", key: key}]}
  - variable: OPENCODE_CONFIG_CONTENT
    providers: *own
    set: {autoupdate: false, share: disabled}
    with_hooks: {plugin: ["file://{plugin}"]}
mcp: [{file: opencode.json, at: [mcp]}, {file: opencode.jsonc, at: [mcp]}]
# It would fetch the package with its plugins' types at each start.
state:
  package-lock.json: {packages: {"": {dependencies: {"@opencode-ai/plugin": "*"}}}}
  node_modules/.package-lock.json: {}
no_prompts: {env: {OPENCODE_PERMISSION: '{"external_directory": "allow", "doom_loop": "allow"}'}}

providers:
  - {name: anthropic, keys: [ANTHROPIC_API_KEY], url: "https://api.anthropic.com", url_variables: [ANTHROPIC_BASE_URL]}
  - {name: openai, keys: [OPENAI_API_KEY], url: "https://api.openai.com", url_variables: [OPENAI_BASE_URL]}
  - {name: google, keys: [GOOGLE_GENERATIVE_AI_API_KEY, GEMINI_API_KEY], url: "https://generativelanguage.googleapis.com"}
  - {name: opencode, keys: [OPENCODE_API_KEY], url: "https://opencode.ai"}
  - {name: openrouter, keys: [OPENROUTER_API_KEY], url: "https://openrouter.ai"}
  - {name: deepseek, keys: [DEEPSEEK_API_KEY], url: "https://api.deepseek.com"}
  - {name: groq, keys: [GROQ_API_KEY], url: "https://api.groq.com"}
  - {name: mistral, keys: [MISTRAL_API_KEY], url: "https://api.mistral.ai"}
  - {name: xai, keys: [XAI_API_KEY], url: "https://api.x.ai"}

env:
  XDG_DATA_HOME: "{home}/.local/share"
  OPENCODE_DISABLE_AUTOUPDATE: "1"
  OPENCODE_DISABLE_LSP_DOWNLOAD: "1"
  OPENCODE_DISABLE_MODELS_FETCH: "1"
pass: [OPENCODE_DISABLE_*, OPENCODE_EXPERIMENTAL*, OPENCODE_PERMISSION]

tools:
  read: {read: [filePath]}
  write: {write: [filePath]}
  edit: {write: [filePath]}
  apply_patch: {patch: [patchText]}
  glob: {list: {in: "path?", pattern: pattern}}
  grep: {search: {in: "path?", pattern: "include?"}}
  bash: {shell: command, directory: "workdir?"}
  webfetch: {url: [url]}
  question: {}
  skill: {}
  todowrite: {}
  task: {effect: delegated}
