preset:
  name: base
  description: What every sandbox starts with
filesystem:
  read: [/usr, /bin, /sbin, /lib, /lib32, /lib64, /libx32, /etc, /opt]
  deny_read: [/etc/shadow*, /etc/gshadow*, /etc/ssh/ssh_host_*, /etc/ssl/private]
  protect: [.envrc, .vscode, .idea, .zed, .cursor, .claude, .codex, .gemini, .mcp.json,
            .devcontainer, .devcontainer.json, .husky, sandkeep.yaml]
env:
  allow: [PATH, TERM, COLORTERM, LANG, LANGUAGE, "LC_*", TZ, USER, LOGNAME, SHELL, EDITOR, VISUAL,
          PAGER, NO_COLOR, CI]
