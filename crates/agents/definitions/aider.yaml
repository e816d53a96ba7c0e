name: aider
install: pipx install aider-chat
resume: --restore-chat-history
dialect: none
no_prompts: {env: {AIDER_YES_ALWAYS: "true"}}

directory: .aider
settings:
  - file: ~/.aider.conf.yml
    paths: [read, model-settings-file, aiderignore]
    commands: [lint-cmd, test-cmd]
    providers:
      - {name: openai, url: openai-api-base, key: openai-api-key}
      - {name: anthropic, key: anthropic-api-key}
  - file: ~/.aider.model.metadata.json
  # Without a list here it would fetch one. It then uses the list that it was installed with.
  - {file: caches/model_prices_and_context_window.json, set: {sandkeep: {}}}
env_files: [~/.env, oauth-keys.env]
shared: [~/.aider.model.settings.yml]

providers:
  - {name: anthropic, keys: [ANTHROPIC_API_KEY], url: "https://api.anthropic.com", url_variables: [ANTHROPIC_API_BASE, ANTHROPIC_BASE_URL]}
  - {name: openai, keys: [OPENAI_API_KEY], url: "https://api.openai.com", url_option: --openai-api-base,
     url_variables: [AIDER_OPENAI_API_BASE, OPENAI_BASE_URL, OPENAI_API_BASE]}
  - {name: gemini, keys: [GEMINI_API_KEY], url: "https://generativelanguage.googleapis.com"}
  - {name: openrouter, keys: [OPENROUTER_API_KEY], url: "https://openrouter.ai"}
  - {name: deepseek, keys: [DEEPSEEK_API_KEY], url: "https://api.deepseek.com"}
  - {name: groq, keys: [GROQ_API_KEY], url: "https://api.groq.com"}
  - {name: xai, keys: [XAI_API_KEY], url: "https://api.x.ai"}
  - {name: ollama, url_variables: [OLLAMA_API_BASE]}

env:
  AIDER_ANALYTICS: "false"
  AIDER_CHECK_UPDATE: "false"
  AIDER_SHOW_RELEASE_NOTES: "false"
  LITELLM_LOCAL_MODEL_COST_MAP: "True"
pass: [AIDER_*]
