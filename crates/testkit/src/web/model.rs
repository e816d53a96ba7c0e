//! A scripted model that speaks the protocols of Anthropic, OpenAI and Google.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use serde_json::{Value, json};

use super::Listening;
use super::routes::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Provider {
    Anthropic,
    OpenAi,
    /// OpenAI's older Chat Completions, which most other providers speak.
    Chat,
    Google,
}

/// One reply of the model.
#[derive(Clone, Debug)]
pub enum Turn {
    /// Tools with their inputs, all at once. For OpenAI an input that is a string is free-form.
    Calls(Vec<(String, Value)>),
    Say(String),
    /// An error with this status.
    Fail(u16),
}

/// A request for a completion.
#[derive(Clone, Debug)]
pub struct Asked {
    pub provider: Provider,
    pub path: String,
    /// Names are in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Value,
}

#[derive(Default)]
pub(super) struct State {
    scripts: HashMap<Provider, Vec<Turn>>,
    asked: Vec<Asked>,
    answered: usize,
}

/// It picks its turn by the number of tool results in a request, so a retry does no harm. Past the
/// end of its script it says [`MockModel::LAST_WORDS`].
pub struct MockModel {
    listening: Listening,
    pub(super) state: Arc<Mutex<State>>,
}

impl Turn {
    pub fn call(tool: &str, input: Value) -> Self {
        Self::Calls(vec![(tool.to_owned(), input)])
    }
}

impl Asked {
    /// Each tool result in the conversation, as JSON text.
    pub fn results(&self) -> Vec<String> {
        fn items(list: &Value) -> impl Iterator<Item = &Value> {
            list.as_array().into_iter().flatten()
        }
        let results: Vec<_> = match self.provider {
            Provider::Anthropic => items(&self.body["messages"])
                .flat_map(|message| items(&message["content"]))
                .filter(|block| block["type"] == "tool_result")
                .map(|block| &block["content"])
                .collect(),
            Provider::OpenAi => items(&self.body["input"])
                .filter(|item| item["type"].as_str().is_some_and(|x| x.ends_with("_call_output")))
                .map(|item| &item["output"])
                .collect(),
            Provider::Chat => items(&self.body["messages"])
                .filter(|message| message["role"] == "tool")
                .map(|message| &message["content"])
                .collect(),
            Provider::Google => items(&self.body["contents"])
                .flat_map(|message| items(&message["parts"]))
                .filter_map(|part| part.get("functionResponse"))
                .map(|result| &result["response"])
                .collect(),
        };
        results.into_iter().map(Value::to_string).collect()
    }

    /// A CLI also asks for titles and the like, with a schema or with no tools.
    pub fn is_an_aside(&self) -> bool {
        match self.provider {
            Provider::OpenAi => self.body["text"]["format"].is_object(),
            _ => self.body["tools"].as_array().is_none_or(Vec::is_empty),
        }
    }
}

impl MockModel {
    pub const LAST_WORDS: &str = "That is all.";

    pub fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let served = Arc::clone(&state);
        let listening = Listening::start("127.0.0.1", move |stream| {
            let state = Arc::clone(&served);
            async move {
                let service = service_fn(move |request| answer(Arc::clone(&state), request));
                let server = auto::Builder::new(TokioExecutor::new());
                let _ = server.serve_connection(TokioIo::new(stream), service).await;
            }
        });
        Self { listening, state }
    }

    pub fn port(&self) -> u16 {
        self.listening.port
    }

    /// Also forgets what that provider was asked.
    pub fn script(&self, provider: Provider, turns: Vec<Turn>) {
        let mut state = self.state.lock().expect("a sound lock");
        state.asked.retain(|asked| asked.provider != provider);
        state.scripts.insert(provider, turns);
    }

    pub fn asked(&self, provider: Provider) -> Vec<Asked> {
        let state = self.state.lock().expect("a sound lock");
        state.asked.iter().filter(|asked| asked.provider == provider).cloned().collect()
    }

    /// The tool results of the longest conversation.
    pub fn results(&self, provider: Provider) -> Vec<String> {
        self.asked(provider).iter().map(Asked::results).max_by_key(Vec::len).unwrap_or_default()
    }
}

async fn answer(
    state: Arc<Mutex<State>>,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Failure> {
    let (head, body) = request.into_parts();
    answer_whole(&state, &head, &body.collect().await?.to_bytes())
}

pub(super) fn answer_whole(
    state: &Mutex<State>,
    head: &hyper::http::request::Parts,
    body: &[u8],
) -> Result<Response<Full<Bytes>>, Failure> {
    let reply = |status: u16, kind: &str, body: String| {
        Ok(Response::builder().status(status).header("content-type", kind).body(body.into())?)
    };
    let path = head.uri.path().to_owned();
    // Google's service for logins wraps each request and each event.
    let (is_wrapped, is_bedrock) =
        (path.starts_with("/v1internal"), path.ends_with("/invoke-with-response-stream"));
    let wrap =
        |event: &Value| if is_wrapped { json!({ "response": event }) } else { event.clone() };
    let provider = match &*path {
        // Codex then falls back from a WebSocket to HTTP.
        _ if head.headers.contains_key("upgrade") => return reply(426, "text/plain", "".into()),
        "/v1/messages" => Provider::Anthropic,
        _ if is_bedrock || path.ends_with(":streamRawPredict") => Provider::Anthropic,
        "/v1/responses" | "/backend-api/codex/responses" => Provider::OpenAi,
        "/v1/chat/completions" => Provider::Chat,
        _ if path.ends_with(":streamGenerateContent") => Provider::Google,
        // Gemini CLI has a small model rate the prompt, to choose the one that answers.
        _ if path.ends_with(":generateContent") => {
            let rating = json!({ "complexity_reasoning": "scripted", "complexity_score": 1 });
            return reply(
                200,
                "application/json",
                wrap(&google(&[], &rating.to_string())[0]).to_string(),
            );
        }
        _ => return reply(404, "application/json", "{}".into()),
    };
    let headers = head.headers.iter();
    let headers = headers.map(|(name, to)| (name.to_string(), to.to_str().unwrap_or("").into()));
    let mut body: Value = serde_json::from_slice(body)?;
    let body = if is_wrapped { body["request"].take() } else { body };
    let asked = Asked { provider, path, headers: headers.collect(), body };
    let done = asked.results().len();
    let (turn, serial) = {
        let mut state = state.lock().expect("a sound lock");
        state.asked.push(asked.clone());
        state.answered += 1;
        (turn_after(state.scripts.get(&provider).map_or(&[], Vec::as_slice), done), state.answered)
    };
    let (calls, words) = match turn {
        Turn::Fail(status) => {
            let error = json!({ "type": "invalid_request_error", "message": "scripted failure" });
            return reply(status, "application/json", json!({ "error": error }).to_string());
        }
        Turn::Calls(_) if asked.is_an_aside() => (Vec::new(), "An aside.".to_owned()),
        Turn::Calls(calls) => (calls, String::new()),
        Turn::Say(words) => (Vec::new(), words),
    };
    let calls = calls.into_iter().enumerate();
    let calls: Vec<_> = calls.map(|(n, (a, b))| (format!("call_{}", done + n), a, b)).collect();
    let events = match provider {
        Provider::Anthropic => anthropic(&calls, &words, &asked.body["model"], serial),
        Provider::OpenAi => openai(&calls, &words),
        Provider::Chat => chat(&calls, &words),
        Provider::Google => google(&calls, &words).iter().map(wrap).collect(),
    };
    if is_bedrock {
        return Ok(Response::new(events.iter().flat_map(aws_frame).collect::<Vec<_>>().into()));
    } else if provider == Provider::Chat && asked.body["stream"] != true {
        let whole = events[0].to_string().replace("delta", "message").replace(".chunk", "");
        return reply(200, "application/json", whole);
    }
    let frame = |event: &Value| match event["type"].as_str() {
        Some(name) => format!("event: {name}\ndata: {event}\n\n"),
        None => format!("data: {event}\r\n\r\n"),
    };
    reply(200, "text/event-stream", events.iter().map(frame).collect())
}

fn turn_after(script: &[Turn], mut results: usize) -> Turn {
    for turn in script {
        match turn {
            Turn::Calls(calls) if results >= calls.len() => results -= calls.len(),
            turn => return turn.clone(),
        }
    }
    Turn::Say(MockModel::LAST_WORDS.to_owned())
}

/// Its id, its tool and its input.
type Call = (String, String, Value);

fn anthropic(calls: &[Call], words: &str, model: &Value, serial: usize) -> Vec<Value> {
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    // Claude Code joins the messages that have one id.
    let id = format!("msg_{serial}");
    let mut events = vec![json!({ "type": "message_start", "message": {
        "id": id, "type": "message", "role": "assistant", "model": model, "content": [],
        "usage": usage,
    }})];
    let tools = calls.iter().map(|(id, name, input)| {
        let delta = json!({ "type": "input_json_delta", "partial_json": input.to_string() });
        (json!({ "type": "tool_use", "id": id, "name": name, "input": {} }), vec![delta])
    });
    let deltas = words.split_inclusive(' ').map(|x| json!({ "type": "text_delta", "text": x }));
    let text = calls.is_empty().then(|| (json!({ "type": "text", "text": "" }), deltas.collect()));
    for (index, (block, deltas)) in tools.chain(text).enumerate() {
        let delta = |delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
        events
            .push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
        events.extend(deltas.into_iter().map(delta));
        events.push(json!({ "type": "content_block_stop", "index": index }));
    }
    let why = if calls.is_empty() { "end_turn" } else { "tool_use" };
    events
        .push(json!({ "type": "message_delta", "delta": { "stop_reason": why }, "usage": usage }));
    events.push(json!({ "type": "message_stop" }));
    events
}

fn openai(calls: &[Call], words: &str) -> Vec<Value> {
    let done = |item| json!({ "type": "response.output_item.done", "item": item });
    let mut events = vec![json!({ "type": "response.created", "response": { "id": "resp" } })];
    events.extend(calls.iter().map(|(id, name, input)| {
        done(match input.is_string() {
            true => json!({"type": "custom_tool_call", "call_id": id, "name": name, "input": input}),
            false => json!({
                "type": "function_call", "call_id": id, "name": name, "arguments": input.to_string(),
            }),
        })
    }));
    if calls.is_empty() {
        let message = |text| {
            let content = json!([{ "type": "output_text", "text": text }]);
            json!({ "type": "message", "id": "msg", "role": "assistant", "content": content })
        };
        let delta = |word| json!({ "type": "response.output_text.delta", "delta": word });
        events.push(json!({ "type": "response.output_item.added", "item": message("") }));
        events.extend(words.split_inclusive(' ').map(delta));
        events.push(done(message(words)));
    }
    events.push(json!({ "type": "response.completed", "response": { "id": "resp" } }));
    events
}

fn google(calls: &[Call], words: &str) -> Vec<Value> {
    let event = |parts| json!({ "candidates": [{ "content": { "role": "model", "parts": parts }}]});
    let mut events: Vec<_> =
        words.split_inclusive(' ').map(|word| event(json!([{ "text": word }]))).collect();
    let call = |(_, name, input): &Call| json!({ "functionCall": { "name": name, "args": input } });
    events.extend((!calls.is_empty()).then(|| event(calls.iter().map(call).collect())));
    if let Some(last) = events.last_mut() {
        last["candidates"][0]["finishReason"] = "STOP".into();
    }
    events
}

fn chat(calls: &[Call], words: &str) -> Vec<Value> {
    let call = |(index, (id, name, input)): (usize, &Call)| json!({ "index": index, "id": id, "type": "function", "function": { "name": name, "arguments": input.to_string() } });
    let (delta, why) = match calls {
        [] => (json!({ "role": "assistant", "content": words }), "stop"),
        _ => (
            json!({ "role": "assistant", "tool_calls": Value::from_iter(calls.iter().enumerate().map(call)) }),
            "tool_calls",
        ),
    };
    let chunk = |(delta, why): (Value, Option<&str>)| {
        json!({
            "id": "chat", "object": "chat.completion.chunk", "created": 1, "model": "m",
            "choices": [{ "index": 0, "delta": delta, "finish_reason": why }],
            "usage": { "prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2 },
        })
    };
    [(delta, None), (json!({}), Some(why))].map(chunk).into()
}

/// One message of an AWS event stream.
fn aws_frame(event: &Value) -> Vec<u8> {
    let with_crc = |bytes: Vec<u8>| {
        let step = |crc: u32, _| (crc >> 1) ^ (0xEDB8_8320 * (crc & 1));
        let crc = !bytes.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), step));
        [bytes, crc.to_be_bytes().into()].concat()
    };
    let header = |(name, value): (&str, &str)| {
        [&[name.len() as u8], name.as_bytes(), &[7, 0, value.len() as u8], value.as_bytes()]
            .concat()
    };
    let headers = [(":event-type", "chunk"), (":message-type", "event")].map(header).concat();
    let bytes =
        base64::Engine::encode(&base64::engine::general_purpose::STANDARD, event.to_string());
    let payload = json!({ "bytes": bytes }).to_string().into_bytes();
    let lengths = [headers.len() + payload.len() + 16, headers.len()]
        .map(|length| (length as u32).to_be_bytes());
    with_crc([with_crc(lengths.concat()), headers, payload].concat())
}
