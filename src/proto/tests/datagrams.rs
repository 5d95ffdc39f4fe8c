//! The bytes on the wire: of the fast path, of recorded exchanges, and where numbers wrap.

use super::*;

#[test]
fn the_fast_path_sends_the_same_bytes_and_leaves_the_same_state_as_the_general_one() {
    let exchange = |has_fast_path| {
        let config =
            Config { has_fast_path, key: Some(crate::Key::from_bytes([1; 32]).into()), ..config() };
        let pair = Pair::with(config);
        let (Pair { mut a, mut b, now }, mut wire, mut lone) = (pair, Vec::new(), 0);
        for now in (now..).step_by(1000).take(100) {
            let mut request = Vec::new();
            push_message(&mut request, Kind::Request, 7, &[now as u8]);
            let mut connection = a.protocol.known_channel(a.opened[0]);
            if !connection.send_lone(
                crate::wire::Lane::Requests,
                &request[0],
                &mut a.outbox,
                || now,
            ) {
                connection.queue_requests(&mut request.into());
            }
            a.poll(now);
            let mut datagram = a.outbox.0.pop().unwrap();
            wire.push(datagram.clone());
            if let Some(Lone { peer, cell }) =
                b.protocol.take_lone(now, &Route::to(remote()), &mut datagram)
            {
                let mut answer = Vec::new();
                Receipt::Handled(1).push(&mut answer);
                b.requests.extend(cell.payload());
                b.protocol.known_channel(peer).finish_lone_request(
                    now,
                    &mut answer.into(),
                    Some((&mut Burst::new(), &mut b.outbox)),
                );
                lone += 1;
            } else {
                b.receive(now, datagram);
            }
            b.poll(now);
            wire.extend(b.outbox.0.iter().cloned());
            a.receive(now + 500, b.outbox.0.pop().unwrap());
            a.poll(now + 500);
        }
        assert_eq!(lone, if has_fast_path { 100 } else { 0 });
        (wire, b.requests, a.protocol.counters(), b.protocol.counters())
    };
    assert!(exchange(true) == exchange(false));
}

/// The datagrams of the recorded exchanges, each with whether the caller sent it.
fn recordings() -> impl Iterator<Item = (Config, Vec<(bool, Vec<Cell>)>)> {
    let circuit = VirtualCircuit::new(1, 100);
    let config = || Config { window_cells: [4096; 2], ..config() };
    let configs = [
        Config { framing: Framing::bare(circuit, circuit), ..config() },
        config(),
        Config { key: Some(crate::Key::from_bytes([1; 32]).into()), ..config() },
    ];
    let datagram = |line: &str| {
        let byte = |at| u8::from_str_radix(&line[at..at + 2], 16).unwrap();
        let bytes = Vec::from_iter((2..line.len()).step_by(2).map(byte));
        (line.starts_with('>'), bytemuck::cast_slice(&bytes).to_vec())
    };
    let bare = include_str!("../../../tests/suite/wire/wire_format_bare.txt");
    let framed = include_str!("../../../tests/suite/wire/wire_format_framed.txt").split("\n\n");
    let texts = [bare].into_iter().chain(framed);
    configs.into_iter().zip(texts.map(move |text| text.lines().map(datagram).collect()))
}

/// The protocol takes each side of the recorded exchanges. It may answer as it likes, but it must
/// understand every datagram.
#[test]
fn the_recorded_exchanges_are_understood_from_both_sides() {
    let mut played = 0;
    for ((config, recording), is_caller) in
        recordings().flat_map(|one| [(one.clone(), true), (one, false)])
    {
        let setup = |datagram: &[Cell]| {
            let mut cells = datagram.to_vec();
            let datagram = config.framing.next_datagram(&mut &mut cells[..]).unwrap();
            if let Addressee::Setup(setup) = config.framing.addressee(&datagram) {
                Some(setup)
            } else {
                None
            }
        };
        // It is given the ID and the nonce that this side had.
        let own = recording.iter().filter(|(by_caller, _)| *by_caller == is_caller);
        let Offer { id, nonce, .. } = (own.filter_map(|(_, datagram)| setup(datagram)))
            .find_map(|setup| match setup {
                Setup::Join { offer, .. } | Setup::Welcome { offer, .. } => Some(offer),
                _ => None,
            })
            .unwrap();
        let mut side = Side::new(config.clone(), [1, 2, 3, 4, id, nonce].into_iter());
        if is_caller {
            let (peer, mut cells) = (side.dial(0), Vec::new());
            for bytes in [8, 8, 410, 0] {
                push_message(&mut cells, Kind::Request, 7, &vec![0; bytes]);
            }
            side.protocol.known_channel(peer).queue_requests(&mut cells.into());
        }
        for (now, (_, datagram)) in
            (1..).zip(recording.iter().filter(|(by_caller, _)| *by_caller != is_caller))
        {
            side.poll(now);
            if let Some(Setup::Join { offer, choice, .. }) = setup(datagram) {
                // A cookie is the callee's own affair, so the recorded one is swapped for today's.
                let Some(Setup::Challenge { cookie, .. }) = setup(&side.outbox.0[0]) else {
                    panic!()
                };
                let (join, mut sealed) = (Setup::Join { cookie, offer, choice }, Outbox::default());
                let route = Route::to(remote());
                side.protocol
                    .handshake
                    .send(&route, join, &[], &mut sealed, &mut Counters::default())
                    .unwrap();
                side.receive(now, sealed.0.remove(0));
            }
            side.receive(now, datagram.clone());
        }
        side.poll(MILLISECOND);
        let drops = side.protocol.counters().drops;
        assert_eq!(drops.damaged + drops.malformed + drops.unauthenticated + drops.stale, 0);
        assert_eq!(side.ended, [(Cause::Closed, 0)]);
        if is_caller {
            assert_eq!(side.replies, [&b"one cell"[..], &[0xAB; 410]].concat());
        } else {
            assert_eq!(side.requests, [&b"one cell"[..], &[1; 8], &[0xAB; 410]].concat());
        }
        played += 1;
    }
    assert_eq!(played, 6);
}

#[test]
fn numbers_wrap_and_datagrams_from_before_the_wrap_run_nothing() {
    let key = Some(crate::Key::from_bytes([1; 32]).into());
    for seed in 0..40 {
        let config = Config { key: key.clone().filter(|_| seed % 2 == 0), ..config() };
        let mut pair =
            Pair { a: Side::new(config.clone(), 100..), b: Side::new(config, 200..), now: 0 };
        pair.a.dial(0);
        let (mut rng, mut expected) = (fastrand::Rng::with_seed(seed), Vec::new());
        let mut history: [Vec<Vec<Cell>>; 2] = Default::default();
        // Each step ends 100 cells before some field wraps. The last few bring every field round to
        // where it was for earlier datagrams.
        for cells in [(1 << 14) - 100, (1 << 24) - (1 << 14) - 200, (1 << 24) - 200]
            .into_iter()
            .chain([(1 << 29) - 200; 9])
        {
            pair.skip(cells);
            let Pair { a, b, now } = &mut pair;
            [&mut *a, &mut *b].into_iter().for_each(|side| side.send(0..200));
            expected.extend(0..200);
            while [&*a, &*b].iter().any(|side| side.requests.len() < expected.len()) {
                *now += 20 * MICROSECOND;
                let sent = [&mut *a, &mut *b].map(|side| {
                    side.poll(*now);
                    std::mem::take(&mut side.outbox.0)
                });
                for ((side, mut datagrams), history) in
                    [&mut *b, &mut *a].into_iter().zip(sent).zip(&mut history)
                {
                    history.extend(datagrams.iter().cloned());
                    datagrams.retain(|_| rng.u8(..10) > 0);
                    datagrams.extend(rng.choice(history.iter()).cloned());
                    rng.shuffle(&mut datagrams);
                    datagrams.into_iter().for_each(|datagram| side.receive(*now, datagram));
                }
                assert!(*now < 100 * SECOND, "seed {seed} is stuck");
            }
        }
        pair.a.connection().close();
        pair.run(SECOND, usize::MAX);
        for side in [pair.a, pair.b] {
            assert!(side.requests == expected && side.ended == [(Cause::Closed, 0)], "seed {seed}");
            assert!(side.protocol.counters().drops.stale > 0);
        }
    }
}
