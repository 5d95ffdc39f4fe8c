//! The functions of `amcell.h`.

mod error;
mod handlers;
mod handles;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::Duration;

use amcell::job::Job;
use amcell::{Key, RequestId};

use error::{Code, Error, Result, guard};
use handlers::{Function, Handler};
use handles::with;

/// A handle, as the header has it.
#[repr(C)]
struct Handle(u64);

// The header has a type for each kind, and the test below compares the two by these names.
type EndpointHandle = Handle;
type PeerHandle = Handle;
type Token = Handle;

// The program vouches for each pointer that is not null, as `amcell.h` says.

fn text<'a>(pointer: *const c_char) -> Result<&'a str> {
    // SAFETY: see above.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    let text = text.ok_or_else(|| Code::Invalid.because("the string is null"))?;
    text.to_str().map_err(|_| Code::Invalid.because("the string is not UTF-8"))
}

#[inline]
fn slice<'a>(pointer: *const c_void, length: usize) -> Result<&'a [u8]> {
    match length {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(Code::Invalid.because("the bytes are null")),
        _ if length > isize::MAX as usize => Err(Code::TooLarge.because("the length is negative")),
        // SAFETY: see above.
        _ => Ok(unsafe { std::slice::from_raw_parts(pointer.cast(), length) }),
    }
}

fn out<'a, T>(pointer: *mut T) -> Result<&'a mut std::mem::MaybeUninit<T>> {
    // SAFETY: see above.
    let place = unsafe { pointer.cast::<std::mem::MaybeUninit<T>>().as_mut() };
    place.ok_or_else(|| Code::Invalid.because("the place for the result is null"))
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $body:block)*) => {
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name($($argument: $kind),*) -> c_int {
                guard(stringify!($name), || Ok($body))
            }
        )*
        #[cfg(test)]
        const FUNCTIONS: &[(&str, &[(&str, &str)])] =
            &[$((stringify!($name), &[$((stringify!($kind), stringify!($argument))),*])),*];
    };
}

functions! {
    fn amcell_create(endpoint: *mut EndpointHandle) {
        out(endpoint)?.write(Handle(handles::create()));
    }

    fn amcell_handler_named(name: *const c_char, handler: *mut u32) {
        // The name is not kept beyond this line, so it need not be static.
        out(handler)?.write(RequestId::<()>::named(text(name)?).number());
    }

    fn amcell_on_request(endpoint: EndpointHandle, handler: u32, function: Function, user: *mut c_void) {
        with(endpoint.0, |it| Handler::new(endpoint.0, it, function, user)?.add_for_request(it, handler))?
    }

    fn amcell_on_reply(endpoint: EndpointHandle, handler: u32, function: Function, user: *mut c_void) {
        with(endpoint.0, |it| Handler::new(endpoint.0, it, function, user)?.add_for_reply(it, handler))?
    }

    fn amcell_on_returned(endpoint: EndpointHandle, function: Function, user: *mut c_void) {
        with(endpoint.0, |it| Handler::new(endpoint.0, it, function, user)?.add_for_returned(it))?
    }

    fn amcell_on_disconnected(endpoint: EndpointHandle, function: Function, user: *mut c_void) {
        with(endpoint.0, |it| Handler::new(endpoint.0, it, function, user)?.add_for_disconnected(it))?
    }

    fn amcell_set_key(endpoint: EndpointHandle, key: *const c_void, length: usize, encrypt: c_int) {
        let bytes = slice(key, length)?.try_into();
        let key = Key::from_bytes(bytes.map_err(|_| Code::Invalid.because("a key has exactly 32 bytes"))?);
        with(endpoint.0, |it| Ok(_ = it.unbound()?.key(key).encrypt(encrypt != 0)))?
    }

    fn amcell_load_key(endpoint: EndpointHandle, path: *const c_char, encrypt: c_int) {
        let key = Key::load(text(path)?).map_err(|error| Error(Code::System, error.to_string()))?;
        with(endpoint.0, |it| Ok(_ = it.unbound()?.key(key).encrypt(encrypt != 0)))?
    }

    fn amcell_set_encrypt(endpoint: EndpointHandle, encrypt: c_int) {
        with(endpoint.0, |it| Ok(_ = it.unbound()?.encrypt(encrypt != 0)))?
    }

    fn amcell_bind(endpoint: EndpointHandle, address: *const c_char) {
        with(endpoint.0, |it| {
            it.endpoint = Some(it.unbound()?.bind(text(address)?)?);
            Ok(())
        })?
    }

    fn amcell_port(endpoint: EndpointHandle, port: *mut c_int) {
        out(port)?.write(with(endpoint.0, |it| Ok(it.bound()?.local_addr().port().into()))?);
    }

    fn amcell_connect(endpoint: EndpointHandle, address: *const c_char, peer: *mut PeerHandle) {
        let address = text(address)?;
        let place = out(peer)?;
        place.write(with(endpoint.0, |it| {
            let books = it.books;
            let endpoint = it.bound()?;
            let peer = endpoint.connect(address)?;
            Ok(Handle(endpoint[books].handle_of(peer)))
        })?);
    }

    fn amcell_request(
        endpoint: EndpointHandle,
        peer: PeerHandle,
        handler: u32,
        bytes: *const c_void,
        length: usize,
    ) {
        let id = RequestId::new(handler);
        let bytes = slice(bytes, length)?;
        let send = |(endpoint, peer): (&mut amcell::Endpoint, _)| Ok(endpoint.request(peer, id, bytes)?);
        handlers::post(endpoint.0, peer.0, id, bytes).unwrap_or_else(|| with(endpoint.0, |it| send(it.peer(peer.0)?)))?
    }

    fn amcell_reply(token: Token, handler: u32, bytes: *const c_void, length: usize) {
        handlers::reply(token.0, handler, slice(bytes, length)?)?
    }

    fn amcell_poll(endpoint: EndpointHandle) {
        with(endpoint.0, |it| Ok(_ = it.bound()?.poll()?))?
    }

    fn amcell_wait(endpoint: EndpointHandle, milliseconds: c_int) {
        with(endpoint.0, |it| {
            let books = it.books;
            let endpoint = it.bound()?;
            let before = endpoint[books].handled;
            let mut wait = endpoint.wait();
            if let Ok(milliseconds) = milliseconds.try_into() {
                wait = wait.timeout(Duration::from_millis(milliseconds));
            }
            Ok(wait.until(|context| context[books].handled > before)?)
        })?
    }

    fn amcell_wait_handled(endpoint: EndpointHandle, peer: PeerHandle) {
        with(endpoint.0, |it| it.peer(peer.0).and_then(|(endpoint, peer)| Ok(endpoint.wait_handled(peer)?)))?
    }

    fn amcell_close(endpoint: EndpointHandle, peer: PeerHandle) {
        with(endpoint.0, |it| it.peer(peer.0).and_then(|(endpoint, peer)| Ok(endpoint.close(peer)?)))?
    }

    fn amcell_join(endpoint: EndpointHandle, rank: *mut c_int, size: *mut c_int) {
        let rank = out(rank)?;
        let size = out(size)?;
        let job = with(endpoint.0, |it| {
            let builder = std::mem::take(it.unbound()?);
            // The handlers have gone with the builder, so nothing is left to try again with.
            let (joined, job) = Job::join(builder).inspect_err(|_| _ = it.destroy(endpoint.0))?;
            it.endpoint = Some(joined);
            Ok(*it.job.insert(job))
        })?;
        rank.write(job.rank() as c_int);
        size.write(job.size() as c_int);
    }

    fn amcell_rank_peer(endpoint: EndpointHandle, rank: c_int, peer: *mut PeerHandle) {
        let rank = rank.try_into().map_err(|_| Code::Invalid.because("the rank is negative"))?;
        out(peer)?.write(with(endpoint.0, |it| {
            let books = it.books;
            let (endpoint, job) = it.joined()?;
            let peer = job.peer(endpoint, rank)?;
            Ok(Handle(endpoint[books].handle_of(peer)))
        })?);
    }

    fn amcell_quiesce(endpoint: EndpointHandle) {
        with(endpoint.0, |it| it.joined().and_then(|(endpoint, job)| Ok(job.quiesce(endpoint)?)))?
    }

    fn amcell_destroy(endpoint: EndpointHandle) {
        with(endpoint.0, |it| {
            match (it.destroy(endpoint.0), it.job) {
                (Some(endpoint), Some(job)) => Ok(job.finish(endpoint)?),
                (Some(endpoint), None) => Ok(endpoint.leave()?),
                (None, _) => Ok(()),
            }
        })?
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::handlers::Message;
    use super::*;

    const HEADER: &str = include_str!("../../include/amcell.h");

    fn c_type(rust: &str) -> String {
        if let Some(target) = rust.strip_prefix("*mut ") {
            return format!("{} *", c_type(target));
        } else if let Some(target) = rust.strip_prefix("*const ") {
            return format!("const {} *", c_type(target));
        }
        let name = match rust {
            "EndpointHandle" => "amcell_endpoint",
            "PeerHandle" => "amcell_peer",
            "Token" => "amcell_token",
            "Function" => "amcell_function",
            "u32" => "uint32_t",
            "usize" => "size_t",
            other => other.trim_start_matches("c_"),
        };
        name.into()
    }

    /// Has the C compiler compare the header with declarations that are made from this library.
    #[test]
    fn the_header_declares_what_the_library_has() {
        let mut source = HEADER.to_owned();
        for (name, arguments) in FUNCTIONS {
            assert!(HEADER.contains(&format!("\nint {name}(")), "{name}");
            let arguments = Vec::from_iter(arguments.iter().map(|(kind, _)| c_type(kind)));
            source += &format!("int {name}({});\n", arguments.join(", "));
        }
        assert_eq!(HEADER.matches("\nint amcell_").count(), FUNCTIONS.len());
        macro_rules! offsets {
            ($($field:ident)*) => {
                [$((format!("offsetof(amcell_message, {})", stringify!($field)), offset_of!(Message, $field) as i32)),*]
            };
        }
        use Code::*;
        let codes = [
            Invalid,
            Stale,
            Misuse,
            System,
            Disconnected,
            Returned,
            TooLarge,
            Full,
            TimedOut,
            Job,
            Internal,
        ];
        let constant = |code: Code| {
            let name = format!("{code:?}").chars().fold("AMCELL".to_owned(), |name, letter| {
                name + if letter.is_uppercase() { "_" } else { "" }
                    + &letter.to_uppercase().to_string()
            });
            (name, code as i32)
        };
        let offsets = offsets!(endpoint peer token bytes length handler outcome why);
        let size = ("sizeof(amcell_message)".to_owned(), size_of::<Message>() as i32);
        for (expression, value) in codes.map(constant).into_iter().chain(offsets).chain([size]) {
            source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
        }
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-Werror", "-xc", "-"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        std::io::Write::write_all(&mut compiler.stdin.take().unwrap(), source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }

    #[test]
    fn a_panic_becomes_a_code() {
        assert_eq!(guard("test", || panic!("on purpose")), Code::Internal as c_int);
    }
}
