//! The bytes of a message, and whether a receive got exactly those.

use fastrand::Rng;
use tagwire::{Completion, Peer};

use super::plan::Message;

/// What a receive buffer holds beforehand, and past the message's end afterwards.
pub const UNTOUCHED: u8 = 0xa5;

pub fn fill(message: &Message, bytes: &mut [u8]) {
    Rng::with_seed(message.content).fill(bytes);
}

/// What is wrong with a receive that should have got `message` from `peer`.
pub fn fault(completion: &Completion, message: &Message, peer: Peer) -> Option<String> {
    let got = match &completion.result {
        Ok(got) => got,
        Err(error) => return Some(error.to_string()),
    };
    if (got.peer, got.tag, got.len) != (peer, message.tag, message.len) {
        return Some(format!("a receive got {got:?} instead of {message:?}"));
    }
    wrong_byte(&completion.buffer, message)
        .map(|at| format!("byte {at} is wrong in the buffer for {message:?}"))
}

fn wrong_byte(buffer: &[u8], message: &Message) -> Option<usize> {
    let mut expected = vec![UNTOUCHED; buffer.len()];
    fill(message, &mut expected[..message.len]);
    // Whole slices compare much faster than single bytes.
    (buffer != expected)
        .then(|| buffer.iter().zip(&expected).take_while(|(got, wanted)| got == wanted).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_byte_is_found_in_the_message_or_past_it() {
        let message = Message { tag: 0, len: 21, content: 9, registered: false, injected: false };
        let mut buffer = [UNTOUCHED; 30];
        fill(&message, &mut buffer[..21]);
        assert_eq!(wrong_byte(&buffer, &message), None);
        for at in 0..buffer.len() {
            let mut changed = buffer;
            changed[at] ^= 1;
            assert_eq!(wrong_byte(&changed, &message), Some(at));
        }
    }
}
