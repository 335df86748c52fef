//! What a buffer does by itself. `tests/buffers.rs` has them in operations.

use super::*;

#[test]
fn values_and_bytes_come_back_in_the_memory_that_they_had() {
    let mut values = Vec::with_capacity(7);
    values.extend([1.5_f64, -2.0]);
    let place = values.as_ptr();
    let back = Buffer::from_values(values).into_values::<f64>().unwrap();
    assert_eq!((back.as_ptr(), back.capacity(), &back[..]), (place, 7, &[1.5, -2.0][..]));

    let bytes = Bytes::from(vec![1, 2, 3, 4]).slice(1..);
    let place = bytes.as_ptr();
    let mut buffer = Buffer::from(bytes);
    assert_eq!(buffer.as_ptr(), place);
    buffer[0] = 9;
    let back = buffer.into_bytes();
    assert_eq!((back.as_ptr(), &back[..]), (place, &[9, 3, 4][..]));
}

#[test]
fn bytes_that_are_no_values_are_refused_and_kept() {
    let mut buffer = Buffer::from_values(vec![1_u32; 3]);
    assert!(buffer.values::<u64>().is_err() && buffer.values_mut::<u64>().is_err());
    let buffer = buffer.into_values::<u64>().unwrap_err().buffer;
    assert_eq!(buffer.values::<u32>().unwrap(), [1; 3]);
    let misaligned = buffer.into_range(1..9);
    assert!(misaligned.values::<u32>().is_err());
    assert_eq!(misaligned.into_values::<u32>().unwrap().len(), 2);
    assert!(Buffer::default().values::<f64>().unwrap().is_empty());
    let vectored = Buffer::vectored([vec![1, 1, 1], vec![1]]);
    assert!(vectored.values::<u32>().is_err());
    assert_eq!(vectored.into_values::<u32>().unwrap(), [0x0101_0101]);
}

#[test]
fn writing_shared_bytes_changes_no_other_buffer() {
    let mut first = Buffer::from_values(vec![7_u64; 3]);
    let (mut second, place) = (first.share(), first.as_ptr());
    assert_eq!(second.as_ptr(), place);
    second.values_mut::<u64>().unwrap()[0] = 1;
    assert_eq!([first.values::<u64>().unwrap(), second.values().unwrap()], [[7; 3], [1, 7, 7]]);
    first[0] = 2;
    assert_eq!(first.reclaim().unwrap().as_ptr(), place, "the last one needs no copy");

    for kept in [Bytes::from_static(b"abc"), Bytes::from(b"abc".to_vec())] {
        let [mut a, _] = Buffer::from(kept.clone()).into_pieces([1, 2]);
        a[0] = b'x';
        assert_eq!((&a[..], &kept[..]), (&b"x"[..], &b"abc"[..]));
    }
}

#[test]
fn pieces_rejoin_only_when_they_are_all_of_one_buffer() {
    let [mut a, b] = Buffer::from(vec![0; 10]).into_pieces([4, 5]);
    a[3] = 1;
    let mut pieces = b.into_chunks(2);
    assert_eq!(Vec::from_iter(pieces.iter().map(|piece| piece.len())), [2, 2, 1]);
    pieces[2][0] = 2;
    let mut pieces = Buffer::rejoin(pieces).unwrap_err();
    pieces.push(Buffer::from(vec![0; 4]).into_range(0..4));
    let mut pieces = Buffer::rejoin(pieces).unwrap_err();
    pieces[3] = a.reclaim().unwrap_err();
    assert_eq!(*Buffer::rejoin(pieces).unwrap(), [0, 0, 0, 1, 0, 0, 0, 0, 2, 0]);
}

#[test]
#[should_panic(expected = "a buffer of 10 bytes has no piece 4..11")]
fn pieces_cannot_reach_past_the_end() {
    _ = Buffer::from(vec![0; 10]).into_pieces([4, 7]);
}

#[test]
fn a_length_that_no_allocator_has_leaves_a_buffer_empty() {
    for len in [0, isize::MAX as usize - 64, usize::MAX] {
        let mut buffer = Buffer::sized_on_arrival::<f64>();
        buffer.size_for(len);
        buffer.fill_from(&[1; 8]);
        assert!(buffer.into_values::<f64>().unwrap().is_empty());
    }
}

#[test]
fn pieces_of_bytes_rejoin_and_are_written_in_place_unless_others_have_them() {
    for is_shared in [false, true] {
        let bytes = Bytes::from(b"abc".to_vec());
        let (place, kept) = (bytes.as_ptr(), is_shared.then(|| bytes.clone()));
        let whole = Buffer::rejoin(Buffer::from(bytes).into_chunks(2)).unwrap();
        let mut piece = whole.into_range(0..2);
        assert_eq!(piece.as_ptr(), place);
        piece[0] = b'x';
        assert_eq!(piece.as_ptr() != place, is_shared);
        assert!(kept.is_none_or(|kept| kept == "abc"));
    }
}

#[test]
fn a_piece_that_takes_many_messages_is_reclaimed_by_itself() {
    let [half, _other] = Buffer::from(vec![0; 64]).into_pieces([32, 32]);
    let last = Cutter::new(half).cut(8);
    assert_eq!(last.reclaim().unwrap().len(), 32);
}
