//! Named mailboxes with tagged send and receive, as a layer outside the library.
//!
//! It has the shape of every layer: `install` takes the builder and returns a `Copy` handle, the
//! endpoint owns the state, and calls take the endpoint.

use std::collections::{HashMap, VecDeque};

use amcell::{Builder, Context, Endpoint, Error, Peer, ReplyId, RequestId, Result, State};

/// The mailbox, the tag, and the letter.
const DELIVER: RequestId<[u8]> = RequestId::named("mailbox.deliver");
/// 1 if the letter was taken, and 0 if the receiver had no room.
const DELIVERED: ReplyId<u8> = ReplyId::named("mailbox.delivered");

const MAX_UNREAD_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub struct Letter {
    pub from: Peer,
    pub tag: u32,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
struct Office {
    boxes: HashMap<u32, VecDeque<Letter>>,
    unread_bytes: usize,
    /// Letters that receivers had no room for since the last `wait_sent`.
    refused: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Mail(State<Office>);

fn number_of(mailbox: &'static str) -> u32 {
    RequestId::<()>::named(mailbox).number()
}

impl Mail {
    pub fn install(builder: &mut Builder) -> Self {
        let office = builder.state(Office::default());
        builder.on_request_with(DELIVER, office, |office, request, message| {
            let cost = size_of::<Letter>() + message.len();
            let Some((header, bytes)) = message
                .split_first_chunk::<8>()
                .filter(|_| office.unread_bytes + cost <= MAX_UNREAD_BYTES)
            else {
                return request.reply(DELIVERED, 0);
            };
            let [mailbox, tag]: [u32; 2] = bytemuck::cast(*header);
            office.unread_bytes += cost;
            office.boxes.entry(mailbox).or_default().push_back(Letter {
                from: request.peer(),
                tag,
                bytes: bytes.to_vec(),
            });
            request.reply(DELIVERED, 1);
        });
        builder.on_reply_with(DELIVERED, office, |office, _, taken| {
            office.refused += usize::from(taken == 0)
        });
        Self(office)
    }

    /// Starts sending a letter. [`wait_sent`](Self::wait_sent) tells whether it arrived.
    pub fn start_send(
        self,
        endpoint: &mut Endpoint,
        to: Peer,
        mailbox: &'static str,
        tag: u32,
        bytes: &[u8],
    ) -> Result<()> {
        endpoint.batch(
            to,
            DELIVER,
            &[bytemuck::bytes_of(&[number_of(mailbox), tag]), bytes].concat(),
        )
    }

    /// Waits until the letters to `to` have arrived. Fails with [`Error::Full`] if any was refused.
    pub fn wait_sent(self, endpoint: &mut Endpoint, to: Peer) -> Result<()> {
        endpoint.wait_handled(to)?;
        if std::mem::take(&mut endpoint.state_mut(self.0)?.refused) == 0 {
            Ok(())
        } else {
            Err(Error::Full)
        }
    }

    pub fn send(
        self,
        endpoint: &mut Endpoint,
        to: Peer,
        mailbox: &'static str,
        tag: u32,
        bytes: &[u8],
    ) -> Result<()> {
        self.start_send(endpoint, to, mailbox, tag, bytes)?;
        self.wait_sent(endpoint, to)
    }

    /// Takes the oldest letter with `tag`, or with any tag, if one has arrived.
    pub fn try_receive(
        self,
        context: &mut Context,
        mailbox: &'static str,
        tag: Option<u32>,
    ) -> Option<Letter> {
        let office = context.state_mut(self.0).ok()?;
        let letters = office.boxes.get_mut(&number_of(mailbox))?;
        let letter = letters
            .remove(letters.iter().position(|letter| tag.is_none_or(|tag| tag == letter.tag))?)?;
        office.unread_bytes -= size_of::<Letter>() + 8 + letter.bytes.len();
        Some(letter)
    }

    /// Polls until there is such a letter.
    pub fn receive(
        self,
        endpoint: &mut Endpoint,
        mailbox: &'static str,
        tag: Option<u32>,
    ) -> Result<Letter> {
        let mut letter = None;
        endpoint.wait().keep_returned().until(|context| {
            letter = self.try_receive(context, mailbox, tag);
            letter.is_some()
        })?;
        letter.ok_or(Error::StateUnavailable)
    }
}
