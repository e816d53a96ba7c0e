name: pi
packages: ["@earendil-works/pi-coding-agent", "@mariozechner/pi-coding-agent"]
install: npm install -g @earendil-works/pi-coding-agent
resume: --continue
subcommands: [auth, config, install, list, mcp, remove, uninstall, update]
dialect: pi
weakness: another extension of Pi can rewrite a call unseen
hook_arguments: [--extension, "{plugin}"]
no_prompts: {arguments: [--approve], unless: [-a, --no-approve, -na]}

directory: .pi/agent
moved_by: {variable: PI_CODING_AGENT_DIR}
shared: [AGENTS.md, AGENTS.override.md, APPEND_SYSTEM.md, CLAUDE.md, SYSTEM.md, bin/*, extensions, git,
         keybindings.json, npm, prompts, skills/*, themes]
settings:
  - {file: settings.json, paths: [extensions, packages, prompts, skills, themes]}
  - file: mcp.json
  - {file: models.json, providers: [{at: providers/*, url: baseUrl, key: apiKey}]}
  - {file: auth.json, providers: [{at: "*", key: key}]}
mcp: [{file: mcp.json, at: [mcpServers]}]

providers:
  - {name: anthropic, keys: [ANTHROPIC_API_KEY, ANTHROPIC_OAUTH_TOKEN], key_prefixes: [sk-ant-oat], url: "https://api.anthropic.com"}
  - {name: openai, keys: [OPENAI_API_KEY], url: "https://api.openai.com"}
  - {name: google, keys: [GEMINI_API_KEY], url: "https://generativelanguage.googleapis.com"}
  - {name: opencode, keys: [OPENCODE_API_KEY], url: "https://opencode.ai"}
  - {name: openrouter, keys: [OPENROUTER_API_KEY], url: "https://openrouter.ai"}
  - {name: deepseek, keys: [DEEPSEEK_API_KEY], url: "https://api.deepseek.com"}
  - {name: groq, keys: [GROQ_API_KEY], url: "https://api.groq.com"}
  - {name: mistral, keys: [MISTRAL_API_KEY], url: "https://api.mistral.ai"}
  - {name: xai, keys: [XAI_API_KEY], url: "https://api.x.ai"}

# It then fetches no updates, packages or tools.
env: {PI_OFFLINE: "1"}

trims_paths: true
tools:
  read: {read: [path]}
  write: {write: [path]}
  edit: {write: [path]}
  ls: {list: {in: "path?"}}
  find: {list: {in: "path?", pattern: pattern}}
  grep: {search: {in: "path?", pattern: "glob?"}}
  bash: {shell: command}
