//! A secret reaches its own endpoint, and nothing else.

use crate::world::{OPEN, World, answer_once, rule};

crate::tests![
    a_secret_reaches_its_endpoint_and_is_not_reflected,
    another_endpoint_gets_only_the_placeholder,
    git_pushes_with_the_secret_as_its_password,
    events_and_messages_flow_past_the_search_for_a_secret,
    an_answer_that_cannot_be_searched_for_the_secret_is_withheld,
];

const SECRET: &str = "dummy-value-0123";

fn bind(world: &mut World) {
    let endpoints = format!("{OPEN}, {{host: b.test, port: PORT, protocol: rest, access: full}}");
    let credentials = "credentials: {TOKEN: ['a.test:PORT']}";
    world.set("TOKEN", SECRET).policy(&(rule(&endpoints, "") + credentials));
}

fn last_login(world: &World) -> String {
    world.server.seen().pop().unwrap().headers["authorization"].clone()
}

fn a_secret_reaches_its_endpoint_and_is_not_reflected(world: &mut World) {
    bind(world);
    for how in ["--http2 https", "--http1.1 https", "--noproxy a.test https", "http"] {
        let answer = world.run(&format!(
            "get -i --compressed -H \"Authorization: Bearer $TOKEN\" {how}://$A/echo"
        ));
        assert_eq!(last_login(world), format!("Bearer {SECRET}"));
        assert_eq!(answer.matches("Bearer ****************").count(), 2, "{answer}");

        let answer = world.run(&format!("get -i -u me:$TOKEN {how}://$A/echo"));
        assert_eq!(last_login(world), "Basic bWU6ZHVtbXktdmFsdWUtMDEyMw==");
        assert!(!answer.contains("ZHVtbXktdmFsdWU"), "{answer}");
    }
    let inside =
        world.run("env; cat /proc/[0-9]*/environ /.sandkeep/tls/*.pem 2> /dev/null || true");
    assert!(!inside.contains(SECRET) && !inside.contains("PRIVATE KEY"));
}

fn another_endpoint_gets_only_the_placeholder(world: &mut World) {
    bind(world);
    world.run("get -H \"Authorization: $TOKEN\" https://$B/ \"https://$A/?$TOKEN\"");
    let [other, own] = &world.server.seen()[..] else { panic!("two requests were made") };
    assert_eq!(other.headers["authorization"], "sandkeep-TOKEN-placeholder");
    assert_eq!(
        (&*own.headers["authorization"], &*own.target),
        (SECRET, "/?sandkeep-TOKEN-placeholder")
    );
    assert!(!format!("{:?}", world.decisions()).contains(SECRET));
}

fn git_pushes_with_the_secret_as_its_password(world: &mut World) {
    if world.needs("git") {
        bind(world);
        world.stock("git init -q --bare repo");
        world.run(
            "git init -q; git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m a
            login=$(printf me:$TOKEN | base64)
            git -c \"http.extraHeader=Authorization: Basic $login\" push -q https://$A/git/repo HEAD:refs/heads/new",
        );
        assert_eq!(last_login(world), "Basic bWU6ZHVtbXktdmFsdWUtMDEyMw==");
        world.stock("git -C repo rev-parse --verify new");
    }
}

fn events_and_messages_flow_past_the_search_for_a_secret(world: &mut World) {
    bind(world);
    let script = format!("python3 ws.py /ws 1:dummy 1:{SECRET}");
    assert_eq!(world.run(&script), "101\ndummy\n****************\n");
    let mut run = world.start("get -N https://$A/events");
    assert_eq!(run.line(), "data: open");
    world.server.emit(&format!("{SECRET} dummy"));
    assert_eq!(run.line(), "data: **************** dummy");
}

fn an_answer_that_cannot_be_searched_for_the_secret_is_withheld(world: &mut World) {
    for (answer, expected) in [
        ("HTTP/1.1 200 OK\r\ncontent-encoding: identity\r\ncontent-length: 4\r\n\r\nbody", "body"),
        (
            "HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: 4\r\n\r\nbody",
            "compressed an answer that might hold a secret",
        ),
    ] {
        let port = answer_once(answer);
        let endpoint = rule(&format!("{{host: a.test, port: {port}}}"), "");
        world
            .set("TOKEN", SECRET)
            .policy(&format!("{endpoint}credentials: {{TOKEN: ['a.test:{port}']}}"));
        let seen = world.run(&format!("get -H \"Authorization: $TOKEN\" http://a.test:{port}/"));
        assert!(seen.contains(expected) && seen.contains("body") == (expected == "body"), "{seen}");
    }
}
