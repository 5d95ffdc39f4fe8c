//! An endpoint that threads share.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use amcell::{Error, SharedEndpoint};

use crate::rig::{ECHO, NOTE, PATIENCE, Rig, logging, millis};

#[test]
fn peers_are_served_while_no_thread_uses_the_endpoint() {
    for rig in [Rig::Udp, Rig::SharedMemory] {
        let (builder, log) = logging();
        let server = rig.bind(builder);
        let address = server.local_addr();
        let shared = SharedEndpoint::new(server).unwrap();
        let mut client = rig.bind(logging().0);
        let peer = client.connect(address).unwrap();
        for number in 0..50 {
            // The thread must come back after any use, however long.
            let guard = shared.lock().unwrap();
            std::thread::sleep(millis(number % 4));
            drop(guard);
            client.request(peer, NOTE, number).unwrap();
            client.wait().on(peer).timeout(PATIENCE).until_handled().unwrap();
        }
        assert!(shared.take().unwrap()[log].notes.iter().copied().eq(0..50));
        assert!(matches!(shared.lock(), Err(Error::Taken)) && shared.try_lock().is_none());
    }
}

#[test]
fn threads_that_send_and_wait_at_once_each_get_their_answers() {
    for rig in [Rig::Udp, Rig::SharedMemory] {
        let (builder, log) = logging();
        let (_server, client, peer) = rig.pair(logging().0, builder);
        let (shared, is_over) = (&SharedEndpoint::new(client).unwrap(), &AtomicBool::new(false));
        std::thread::scope(|scope| {
            // This wait outlasts all the others, and must keep none of them out.
            let idler =
                scope.spawn(|| shared.lock()?.wait_until(Some(PATIENCE), |_| is_over.load(SeqCst)));
            let callers = [0, 1, 2, 3].map(|thread| {
                scope.spawn(move || {
                    for round in 0..200 {
                        let mut endpoint = shared.lock().unwrap();
                        endpoint.batch(peer, ECHO, &[thread, round]).unwrap();
                        let waited = endpoint.wait_until(Some(PATIENCE), |context| {
                            let mut own = context[log].echoes.extract_if(.., |it| it[0] == thread);
                            own.next().inspect(|echo| assert_eq!(echo[1], round)).is_some()
                        });
                        waited.unwrap();
                    }
                })
            });
            callers.into_iter().for_each(|caller| caller.join().unwrap());
            is_over.store(true, SeqCst);
            shared.lock().unwrap().waker().wake();
            idler.join().unwrap().unwrap();
        });
    }
}

#[test]
fn every_wait_ends_at_its_timeout_at_a_panic_or_when_the_endpoint_is_taken() {
    let shared = &SharedEndpoint::new(Rig::Udp.bind(logging().0)).unwrap();
    let wait = |timeout| shared.lock()?.wait_until(timeout, |_| false);
    std::thread::scope(|scope| {
        let panicking = scope.spawn(|| {
            let mut calls = 0..;
            let done = |_: &mut _| match calls.next() {
                Some(0) => false,
                _ => std::panic::resume_unwind(Box::new(())),
            };
            shared.lock().unwrap().wait_until(None, done)
        });
        assert!(panicking.join().is_err());
        let endless = [(); 3].map(|()| scope.spawn(|| wait(None)));
        assert!(matches!(wait(Some(millis(30))), Err(Error::TimedOut)));
        drop(shared.take().unwrap());
        assert!(endless.into_iter().all(|it| matches!(it.join().unwrap(), Err(Error::Taken))));
    });
}
