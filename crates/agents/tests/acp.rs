//! What the filter between an editor and an agent does with messages that are out of the ordinary.
#![cfg(test)]

use sandkeep_agents::acp::{Filter, Side, Verdict};
use serde_json::{Value, json};

fn judge(filter: &mut Filter, from: Side, message: &Value) -> Verdict {
    filter.judge(from, message.to_string().as_bytes())
}

#[track_caller]
fn refusal(verdict: Verdict) -> (String, Option<Value>) {
    let Verdict::Refuse { why, reply } = verdict else { panic!("{verdict:?}") };
    (why, reply.map(|reply| reply["id"].clone()))
}

#[test]
fn a_message_needs_a_method_or_a_short_id() {
    let filter = &mut Filter::default();
    assert_eq!(filter.judge(Side::Editor, b" \r\n"), Verdict::Blank);
    let list = |id| json!({ "id": id, "method": "session/list" });
    for (message, why) in [
        (list(json!([1])), "its id is no short string or number"),
        (list(json!("x".repeat(300))), "its id is no short string or number"),
        (json!({ "params": {} }), "it has no method and no id"),
    ] {
        assert_eq!(refusal(judge(filter, Side::Editor, &message)), (why.into(), Some(Value::Null)));
    }
    assert!(matches!(judge(filter, Side::Editor, &list(json!("x"))), Verdict::Pass(_)));
}

#[test]
fn only_so_many_requests_wait_for_an_answer() {
    let filter = &mut Filter::default();
    let ask = |id: u32| json!({ "id": id, "method": "session/request_permission" });
    for id in 0..1024 {
        assert!(matches!(judge(filter, Side::Agent, &ask(id)), Verdict::Pass(_)));
    }
    assert_eq!(
        refusal(judge(filter, Side::Agent, &ask(1024))),
        ("1024 requests have no answer yet".into(), Some(json!(1024)))
    );
    judge(filter, Side::Editor, &json!({ "id": 0, "result": {} }));
    assert!(matches!(judge(filter, Side::Agent, &ask(1024)), Verdict::Pass(_)));
}

#[test]
fn the_editor_gets_an_error_from_an_agent_of_another_version() {
    let filter = &mut Filter::default();
    judge(filter, Side::Editor, &json!({ "id": 0, "method": "initialize" }));
    let answer = json!({ "id": 0, "result": { "protocolVersion": 2 } });
    let Verdict::Pass(sent) = judge(filter, Side::Agent, &answer) else { panic!() };
    assert!(sent["error"]["message"].as_str().unwrap().contains("only version 1"), "{sent}");
    assert_eq!((&sent["id"], sent.get("result")), (&json!(0), None));
}

#[test]
fn a_prompt_that_is_withdrawn_has_one_answer_and_not_the_agents() {
    let filter = &mut Filter::default();
    let prompt = json!({ "id": 7, "method": "session/prompt" });
    let Verdict::Prompt(prompt) = judge(filter, Side::Editor, &prompt) else { panic!() };
    let answer = filter.withdraw(&prompt, "no checkpoint");
    assert_eq!([&answer["id"], &answer["error"]["message"]], [&json!(7), &json!("no checkpoint")]);
    let late = judge(filter, Side::Agent, &json!({ "id": 7, "result": {} }));
    assert_eq!(refusal(late), ("it answers no request".into(), None));
}
