// Runs Sandkeep's hook for an agent whose own hooks are plugins.

import { spawn } from "node:child_process";

export interface Payload {
  hook_event_name: "SessionStart" | "UserPromptSubmit" | "PreToolUse" | "PostToolUse" | "PostToolUseFailure";
  tool_name?: string;
  tool_input?: unknown;
  tool_use_id?: string;
  cwd?: string;
  prompt?: string;
  session_id?: string;
  prompt_id?: string;
  tool_response?: { error?: object; interrupted?: boolean };
}

export interface Reply {
  /** Why the call must not run. */
  permissionDecisionReason?: string;
  /** What to add to the call's result. */
  additionalContext?: string;
}

const command: string = process.env["SANDKEEP_HOOK"] ?? "exit 2";

/** Never fails: whatever goes wrong comes back as a denial. */
export function ask(payload: Payload): Promise<Reply> {
  return new Promise<Reply>((resolve): void => {
    const fail = (): void => {
      resolve({ permissionDecisionReason: "Sandkeep blocked this call, since its hook failed." });
    };
    const hook = spawn("/bin/sh", ["-c", command], { cwd: "/", stdio: ["pipe", "pipe", "ignore"] });
    let output = "";
    hook.stdout.setEncoding("utf8").on("data", (text: string): void => {
      output += text;
    });
    hook.on("error", fail).on("close", (status: number | null): void => {
      try {
        const reply = JSON.parse(output || "{}") as { hookSpecificOutput?: Reply };
        if (status === 0) resolve(reply.hookSpecificOutput ?? {});
        else fail();
      } catch {
        fail();
      }
    });
    hook.stdin.on("error", fail).end(JSON.stringify(payload));
  });
}
