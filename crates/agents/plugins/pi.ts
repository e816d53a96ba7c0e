// The extension that makes each of Pi's tool calls a step.

import { ask } from "./hook.ts";

interface Call {
  toolName: string;
  toolCallId: string;
  input: unknown;
}

interface EndedCall extends Call {
  isError: boolean;
}

interface Message {
  role: string;
  toolCallId?: string;
  content: unknown[];
}

interface Note {
  message: { customType: string; content: string; display: boolean };
}

type Handler<Event, Reply> = (event: Event, context: { cwd: string }) => Promise<Reply | undefined>;

interface Pi {
  on(name: "before_agent_start", handler: Handler<{ prompt: string }, Note>): void;
  on(name: "tool_call", handler: Handler<Call, { block: true; reason: string }>): void;
  on(name: "tool_execution_end", handler: Handler<EndedCall, never>): void;
  on(name: "message_end", handler: Handler<{ message: Message }, { message: Message }>): void;
}

export default async function sandkeep(pi: Pi): Promise<void> {
  pi.on("before_agent_start", async ({ prompt }: { prompt: string }) => {
    const content = (await ask({ hook_event_name: "UserPromptSubmit", prompt })).additionalContext;
    return content === undefined ? undefined : { message: { customType: "sandkeep", content, display: false } };
  });
  pi.on("tool_call", async (call: Call, { cwd }: { cwd: string }) => {
    const about = { tool_name: call.toolName, tool_use_id: call.toolCallId, tool_input: call.input, cwd };
    const reason = (await ask({ hook_event_name: "PreToolUse", ...about })).permissionDecisionReason;
    return reason === undefined ? undefined : { block: true, reason };
  });
  // This comes after `tool_result`, where another extension may still format what the call wrote.
  const notes = new Map<string | undefined, string>();
  pi.on("tool_execution_end", async (call: EndedCall) => {
    const tool_response = call.isError ? { error: {} } : {};
    const about = { tool_name: call.toolName, tool_use_id: call.toolCallId, tool_response };
    const text = (await ask({ hook_event_name: "PostToolUse", ...about })).additionalContext;
    if (text !== undefined) notes.set(call.toolCallId, text);
    return undefined;
  });
  pi.on("message_end", ({ message }: { message: Message }) => {
    const text = notes.get(message.toolCallId);
    if (!notes.delete(message.toolCallId)) return Promise.resolve(undefined);
    return Promise.resolve({ message: { ...message, content: [...message.content, { type: "text", text }] } });
  });
  await ask({ hook_event_name: "SessionStart" });
}
