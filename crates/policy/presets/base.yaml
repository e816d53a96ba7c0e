preset:
  name: base
  description: What every sandbox starts with
filesystem:
  read: [/usr, /bin, /sbin, /lib, /lib32, /lib64, /libx32, /etc, /opt, /var/cache/fontconfig,
         /var/lib/ca-certificates, /var/lib/dpkg, /var/lib/pacman/local, /var/lib/rpm,
         /nix/store, /gnu/store, /run/current-system]
  # For root, all else in /etc that is not world-readable is hidden too.
  deny_read: [/etc/shadow, /etc/shadow-, /etc/gshadow, /etc/gshadow-, /etc/ssh/ssh_host_*_key,
              /etc/ssl/private, /etc/pki/tls/private, /etc/apt/auth.conf, /etc/apt/auth.conf.d]
  protect: [.envrc, .vscode, .idea, .zed, .cursor, .claude, .codex, .gemini, .mcp.json,
            .opencode, opencode.json, opencode.jsonc, .qwen, .pi, .aider.conf.yml,
            .github/copilot, .github/hooks, .github/mcp.json,
            .devcontainer, .devcontainer.json, .husky, sandkeep.yaml]
env:
  # Nothing here may hold a URL, since a URL can hold a password.
  allow: [PATH, TERM, COLORTERM, TERM_PROGRAM, COLUMNS, LINES, LANG, LANGUAGE, "LC_*", TZ,
          USER, LOGNAME, SHELL, EDITOR, VISUAL, PAGER, LESS, LS_COLORS, NO_COLOR, FORCE_COLOR,
          CLICOLOR, CLICOLOR_FORCE, CI, SOURCE_DATE_EPOCH, LOCALE_ARCHIVE,
          GIT_AUTHOR_NAME, GIT_AUTHOR_EMAIL, GIT_COMMITTER_NAME, GIT_COMMITTER_EMAIL,
          CC, CXX, CFLAGS, CXXFLAGS, CPPFLAGS, LDFLAGS, PKG_CONFIG_PATH,
          CARGO_HOME, CARGO_TERM_COLOR, CARGO_NET_OFFLINE, RUSTFLAGS, RUST_BACKTRACE,
          RUSTUP_HOME, RUSTUP_TOOLCHAIN,
          NVM_DIR, NVM_BIN, FNM_DIR, VOLTA_HOME, PNPM_HOME, BUN_INSTALL, NODE_ENV,
          PYENV_ROOT, PYENV_VERSION, VIRTUAL_ENV, CONDA_PREFIX, CONDA_DEFAULT_ENV,
          UV_PYTHON_INSTALL_DIR, GOROOT, GOPATH, GOFLAGS, GOTOOLCHAIN, GOENV_ROOT,
          JAVA_HOME, RBENV_ROOT, RBENV_VERSION, NODENV_ROOT, ASDF_DATA_DIR, MISE_DATA_DIR,
          ELAN_HOME, OPAMROOT, HOMEBREW_PREFIX]
