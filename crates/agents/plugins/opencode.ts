// The plugin that makes each of OpenCode's tool calls a step.

import { ask } from "./hook.ts";

interface Call {
  tool: string;
  sessionID: string;
  callID: string;
}

interface Event {
  type: string;
  properties?: { info?: { id: string; parentID?: string }; part?: Call & { state?: { status?: string } } };
}

interface Message {
  message: { id: string; sessionID: string };
  parts: { type: string; text?: string; synthetic?: boolean; id?: string; sessionID?: string; messageID?: string }[];
}

interface Result {
  output?: string;
  metadata?: { exit?: number | null };
}

interface Hooks {
  "chat.message": (input: unknown, output: Message) => Promise<void>;
  "tool.execute.before": (call: Call, output: { args: unknown }) => Promise<void>;
  "tool.execute.after": (call: Call, result?: Result) => Promise<void>;
  event: (input: { event: Event }) => Promise<void>;
}

export async function Sandkeep({ directory }: { directory: string }): Promise<Hooks> {
  const about = (call: Call): { tool_name: string; tool_use_id: string; cwd: string } => ({
    tool_name: call.tool,
    tool_use_id: `${call.sessionID}/${call.callID}`,
    cwd: directory,
  });
  const ofSubagents = new Set<string>();
  await ask({ hook_event_name: "SessionStart" });
  return {
    async "chat.message"(_: unknown, { message: { id, sessionID }, parts }: Message): Promise<void> {
      if (ofSubagents.has(sessionID)) return;
      const prompt = parts.map((part): string => (part.synthetic ? "" : (part.text ?? ""))).join("");
      const reply = await ask({ hook_event_name: "UserPromptSubmit", prompt, session_id: sessionID, prompt_id: id });
      const text = reply.additionalContext;
      if (text === undefined) return;
      parts.push({ type: "text", text, synthetic: true, id: `prt_${id.slice(4)}note`, sessionID, messageID: id });
    },
    async "tool.execute.before"(call: Call, { args }: { args: unknown }): Promise<void> {
      const reply = await ask({ hook_event_name: "PreToolUse", tool_input: args, ...about(call) });
      if (reply.permissionDecisionReason !== undefined) throw new Error(reply.permissionDecisionReason);
    },
    async "tool.execute.after"(call: Call, result?: Result): Promise<void> {
      const exit = result?.metadata?.exit;
      const tool_response = exit ? { error: {} } : { interrupted: exit === null };
      const note = (await ask({ hook_event_name: "PostToolUse", tool_response, ...about(call) })).additionalContext;
      if (note !== undefined && result?.output !== undefined) result.output += `\n\n${note}`;
    },
    // No hook follows a call that fails.
    async event({ event }: { event: Event }): Promise<void> {
      const { info, part } = event.properties ?? {};
      if (event.type === "session.created" && info?.parentID !== undefined) ofSubagents.add(info.id);
      if (part?.state?.status === "error") await ask({ hook_event_name: "PostToolUseFailure", ...about(part) });
    },
  };
}
