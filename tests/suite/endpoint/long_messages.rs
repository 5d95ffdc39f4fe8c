//! Sending from several slices or an owned buffer, keeping a buffer, and landing in place.

use amcell::sim::Faults;
use amcell::{Body, Builder, Error, Failure, ReplyId, RequestId, State};

use crate::rig::{ECHO, ECHOED, NOTE, Rig, builder, logging, on_every_rig, returned, seeds};

const WRITE: RequestId<[u8]> = RequestId::named("write");
/// Its reply is a write to the caller.
const WRITE_BACK: RequestId<[u8]> = RequestId::named("write back");
const WRITTEN: ReplyId<[u8]> = ReplyId::named("written");
/// The head of a write that has no place.
const NOWHERE: u32 = u32::MAX;

/// Around each length at which a message changes its form.
const LENGTHS: [usize; 14] =
    [0, 1, 36, 40, 41, 400, 401, 513, 1040, 4096, 16_320, 16_321, 70_000, 700_001];

fn random(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

#[test]
fn slices_and_owned_buffers_arrive_as_the_messages_that_they_make_up() {
    on_every_rig(|rig| {
        let (mut server, (client, log)) = (builder(), logging());
        server.on_request(ECHO, |request, bytes| {
            let (head, body) = bytes.split_at(bytes.len() / 3);
            request.reply_from(ECHOED, [head, &[], body]);
        });
        let (_server, mut client, peer) = rig.pair(server, client);
        for message in LENGTHS.map(random) {
            let (head, body) = message.split_at(message.len().min(7));
            let mut lent = message.clone();
            client.request_from(peer, ECHO, [head, body]).unwrap();
            client.batch_from(peer, ECHO, &Vec::from_iter(message.chunks(33))[..]).unwrap();
            client.request_from(peer, ECHO, message.clone()).unwrap();
            client.wait_handled(peer).unwrap();
            client.post_from(peer, ECHO, &mut lent).unwrap();
            client.wait_handled(peer).unwrap();
            let echoes = std::mem::take(&mut client[log].echoes);
            assert!(lent.is_empty() && echoes == vec![message; 4]);
        }
    });
}

#[test]
fn a_buffer_that_is_refused_or_returned_is_not_lost() {
    on_every_rig(|rig| {
        let mut server = builder();
        server.max_message_bytes(5000);
        let (_server, mut client, peer) = rig.pair(server, builder());
        let mut lent = random(5001);
        let outcome = client.request_from(peer, ECHO, &mut lent);
        assert!(matches!(outcome, Err(Error::TooLarge { .. })) && lent == random(5001));
        client.request_from(peer, ECHO, random(5000)).unwrap();
        let back = returned(client.wait_handled(peer));
        assert!(back[0].failure() == Failure::UnknownHandler && back[0].bytes() == random(5000));
    });
}

#[test]
fn a_handler_can_keep_a_buffer_or_send_it_on() {
    on_every_rig(|rig| {
        let (mut server, mut client) = (builder(), builder());
        server.on_request_owned(ECHO, |request, bytes| request.reply_from(ECHOED, bytes));
        let (keep, kept) = std::sync::mpsc::channel();
        client.on_reply_owned(ECHOED, move |_, bytes| keep.send(bytes).unwrap());
        let (_server, mut client, peer) = rig.pair(server, client);
        let messages = LENGTHS.map(random);
        for waits in [true, false] {
            for message in &messages {
                client.batch(peer, ECHO, message).unwrap();
                waits.then(|| client.wait_handled(peer).unwrap());
            }
            client.wait_handled(peer).unwrap();
            assert!(kept.try_iter().eq(messages.iter().cloned()));
        }
    });
}

/// Memory that writes land in, and what the handler has seen of each.
struct Disk {
    bytes: Vec<u8>,
    writes: Vec<(u32, Vec<u8>)>,
    /// How often a place is given before it is taken away.
    places_left: usize,
}

fn with_disk(builder: &mut Builder, places_left: usize) -> State<Disk> {
    fn place(disk: &mut Disk, offset: u32) -> Option<&mut [u8]> {
        disk.places_left = disk.places_left.checked_sub(1)?;
        disk.bytes.get_mut(offset as usize..)
    }
    fn note(disk: &mut Disk, offset: u32, body: Body<'_>) {
        let bytes = match body {
            Body::Landed(length) => &disk.bytes[offset as usize..][..length],
            Body::Unplaced(bytes) => bytes,
        };
        assert_eq!(matches!(body, Body::Unplaced(_)), offset == NOWHERE);
        disk.writes.push((offset, bytes.to_vec()));
    }
    builder.on_request(WRITE_BACK, |request, bytes| request.reply(WRITTEN, bytes));
    let disk = builder.state(Disk { bytes: vec![0; 1 << 20], writes: Vec::new(), places_left });
    builder.on_request_landing(
        WRITE,
        disk,
        |it, _, at| place(it, at),
        |it, _, at, b| note(it, at, b),
    );
    builder.on_reply_landing(
        WRITTEN,
        disk,
        |it, _, at| place(it, at),
        |it, _, at, b| note(it, at, b),
    );
    disk
}

fn overlapping_writes_land_in_order(rig: &Rig, seed: u64) {
    let (mut server, mut client, mut rng) = (builder(), builder(), fastrand::Rng::with_seed(seed));
    let [theirs, ours] = [&mut server, &mut client].map(|it| with_disk(it, usize::MAX));
    let (server, mut client, peer) = rig.pair(server, client);
    let (mut expected, mut writes) = (vec![0; 1 << 20], Vec::new());
    for _ in 0..30 {
        let body = random(LENGTHS[rng.usize(..13)] + rng.usize(..3) * rng.usize(..100));
        let offset = if rng.u8(..5) == 0 { NOWHERE } else { rng.u32(..5000) };
        for id in [WRITE, WRITE_BACK] {
            client.batch_from(peer, id, [&offset.to_ne_bytes()[..], &body]).unwrap();
            rng.bool().then(|| client.wait_handled(peer).unwrap());
        }
        if offset != NOWHERE {
            expected[offset as usize..][..body.len()].copy_from_slice(&body);
        }
        writes.push((offset, body));
    }
    client.wait_handled(peer).unwrap();
    for disk in [&server.stop()[theirs], &client[ours]] {
        assert!(disk.writes == writes && disk.bytes == expected, "seed {seed}");
    }
}

#[test]
fn requests_and_replies_land_whole_and_in_order() {
    on_every_rig(|rig| overlapping_writes_land_in_order(rig, 0));
    for seed in seeds(1..30) {
        let faults = [Faults::none(), Faults::none().loss(0.02)][seed as usize % 2];
        overlapping_writes_land_in_order(&Rig::simulated(seed, faults), seed);
    }
}

#[test]
fn a_message_that_lands_needs_no_memory_for_its_reassembly() {
    for rig in [Rig::perfect(), Rig::Udp, Rig::SharedMemory] {
        let mut server = builder();
        let disk = with_disk(server.max_reassembly_bytes(600_000), usize::MAX);
        let (server, mut client, peer) = rig.pair(server, builder());
        client.request_from(peer, WRITE, [&[0; 4][..], &random(1 << 20)]).unwrap();
        client.wait_handled(peer).unwrap();
        assert!(server.stop()[disk].bytes == random(1 << 20));
    }
}

#[test]
fn a_message_that_does_not_fit_its_place_is_returned_and_the_next_one_runs() {
    const END: u32 = 1 << 20;
    on_every_rig(|rig| {
        let ((mut server, log), mut client) = (logging(), builder());
        let [disk, _] = [&mut server, &mut client].map(|it| with_disk(it, usize::MAX));
        let (server, mut client, peer) = rig.pair(server, client);
        let past_the_end = |length: u32| {
            [&(END + 1 - length).to_ne_bytes()[..], &random(length as usize)].concat()
        };
        for message in [vec![0; 3], past_the_end(10), past_the_end(900_000)] {
            for (id, failure) in
                [(WRITE, Failure::WrongSize), (WRITE_BACK, Failure::WrongReplySize)]
            {
                client.request(peer, id, &message).unwrap();
                let back = returned(client.wait_handled(peer));
                assert!(back[0].failure() == failure && back[0].bytes() == message);
                client.request(peer, NOTE, 1).unwrap();
            }
        }
        client.wait_handled(peer).unwrap();
        let server = server.stop();
        assert!(server[log].notes.len() == 6 && server[disk].writes.is_empty());
    });
}

#[test]
fn a_place_that_is_taken_away_or_panics_fails_only_its_own_request() {
    const PANIC: RequestId<[u8]> = RequestId::named("panic");
    on_every_rig(|rig| {
        let (mut server, log) = logging();
        let disk = with_disk(&mut server, 1);
        server.on_request_landing(
            PANIC,
            disk,
            |_, _, ()| std::panic::resume_unwind(Box::new(())),
            |_, _, (), _| {},
        );
        let (server, mut client, peer) = rig.pair(server, builder());
        for (id, failure) in [(WRITE, Failure::WrongSize), (PANIC, Failure::Panicked)] {
            client.request(peer, id, &vec![0; 1 << 20]).unwrap();
            assert_eq!(returned(client.wait_handled(peer))[0].failure(), failure);
        }
        client.request(peer, NOTE, 1).unwrap();
        client.wait_handled(peer).unwrap();
        assert_eq!(server.stop()[log].notes, [1]);
    });
}

#[test]
fn a_short_reply_can_come_from_slices_with_a_typed_id() {
    const SUM: ReplyId<[u32; 2]> = ReplyId::named("pair");
    let (mut server, mut client) = (builder(), builder());
    server.on_request(NOTE, |request, _| {
        request.reply_from(SUM, [&1_u32.to_ne_bytes()[..], &2_u32.to_ne_bytes()])
    });
    let pair = client.state([0; 2]);
    client.on_reply_with(SUM, pair, |pair, _, numbers| *pair = numbers);
    let rig = Rig::perfect();
    let (_server, mut client, peer) = rig.pair(server, client);
    client.request(peer, NOTE, 0).unwrap();
    client.wait_handled(peer).unwrap();
    assert_eq!(client[pair], [1, 2]);
}

#[test]
#[allow(unsafe_code)]
fn borrowed_bytes_are_free_once_confirmed_and_arrive_whole_if_they_are_taken_back_sooner() {
    use crate::rig::{ECHO, logging};

    crate::rig::on_every_rig(|rig| {
        let (builder, log) = logging();
        let (_server, mut client, peer) = rig.pair(logging().0, builder);
        let mut bytes = vec![1; 400_000];
        for is_kept in [true, false] {
            // SAFETY: it is dropped below.
            let borrowed = unsafe { amcell::Borrowed::new(&bytes) };
            client.post_from(peer, ECHO, &borrowed).unwrap();
            client.flush();
            assert!(!borrowed.is_free());
            if is_kept {
                client.wait_handled(peer).unwrap();
                assert!(borrowed.is_free());
            }
            drop(borrowed);
            bytes.iter_mut().for_each(|byte| *byte += 1);
        }
        client.wait_handled(peer).unwrap();
        assert!(client[log].echoes == [vec![1; 400_000], vec![2; 400_000]]);
    });
}
