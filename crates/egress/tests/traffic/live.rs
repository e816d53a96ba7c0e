//! Changes while a run lasts.

use std::io::Read;
use std::net::{TcpListener, TcpStream};

use sandkeep_egress::Publish;

use crate::supervisor::Order;
use crate::world::{INSPECTED, OPEN, READ_ONLY, World, rule};

crate::tests![
    a_run_that_began_without_a_network_gets_one_and_loses_it,
    a_change_closes_what_it_no_longer_allows_and_nothing_else,
    a_port_is_published_while_the_run_lasts,
    nothing_new_is_let_out_while_the_queue_is_full,
];

fn change(world: &World, endpoints: &str, more: &str) -> Order {
    Order::Policy(world.fill(&rule(endpoints, more)))
}

fn a_run_that_began_without_a_network_gets_one_and_loses_it(world: &mut World) {
    let mut run = world.start(
        "while read _; do
        code https://$A/; code --noproxy '*' http://$A/; code http://127.0.0.1:$T_PORT/; echo; done",
    );
    assert_eq!(run.go_on().line(), "000 000 000");
    run.order(&change(world, &format!("{READ_ONLY}, {{host: localhost, port: PORT}}"), ""));
    assert_eq!(run.go_on().line(), "200 200 200");
    run.order(&Order::Policy(String::new()));
    assert_eq!(run.go_on().line(), "000 000 000");
}

fn a_change_closes_what_it_no_longer_allows_and_nothing_else(world: &mut World) {
    let no_events =
        "{host: a.test, port: PORT, protocol: rest, access: full, deny_rules: [{path: /events}]}";
    for (first, harmless, last, more) in [
        (OPEN, OPEN, "{host: b.test, port: PORT}", ""),
        (OPEN, OPEN, INSPECTED, ""),
        (OPEN, OPEN, OPEN, "binaries: [{path: /usr/bin/git}]"),
        (INSPECTED, READ_ONLY, no_events, ""),
    ] {
        let mut run = world.allow(first).start("get -N https://$A/events || echo closed $?; cat");
        assert_eq!(run.line(), "data: open");
        run.order(&change(world, harmless, "binaries: [{path: /usr/bin/curl}]"));
        world.server.emit("kept");
        assert_eq!(run.line(), "data: kept");
        run.order(&change(world, last, more));
        world.server.emit("leaked");
        let rest = run.finish();
        // 28 is curl's own timeout.
        assert!(!rest.contains("leaked") && !rest.contains("closed 28"), "{last}: {rest}");
    }
}

fn a_port_is_published_while_the_run_lasts(world: &mut World) {
    let mut run = world.start(
        "python3 -uc \"
import socket
server = socket.create_server(('127.0.0.1', 3000))
print('ready')
server.accept()[0].sendall(b'inside')\"; read _",
    );
    assert_eq!(run.line(), "ready");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let host_port = Some(taken.local_addr().unwrap().port());
    assert!(run.order(&Order::Publish(Publish { host_port, port: 3000 })).contains("in use"));

    let address = run.order(&Order::Publish(Publish { host_port: None, port: 3000 }));
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    let mut text = String::new();
    TcpStream::connect(&address).unwrap().read_to_string(&mut text).unwrap();
    assert_eq!(text, "inside");
}

fn nothing_new_is_let_out_while_the_queue_is_full(world: &mut World) {
    world.allow(OPEN).wishes.stalled_queue = Some(2);
    let mut run = world.start(
        "for _ in 1 2 3; do code http://$A/; done; echo; read _
        until get -f http://$A/; do :; done",
    );
    assert_eq!(run.line(), "200 200 503");
    assert_eq!(world.server.connections(), 2);
    run.order(&Order::Drain);
    run.go_on();
    assert_eq!(run.finish(), "ok");
    assert_eq!(world.log().len(), 3);
}
