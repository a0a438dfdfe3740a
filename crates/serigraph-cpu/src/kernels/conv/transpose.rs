//! Transposes between the layout that filters are stored in and the one that tiles use.

/// The side of the squares that are transposed: a cache line of floats.
pub(super) const SQUARE_SIDE: usize = 16;

/// The columns of a square whose first `rows` rows `row` gives, each with up to [`SQUARE_SIDE`]
/// floats. Every line is read and written in one go, since lines a power of two apart evict each
/// other.
#[inline(always)]
pub(super) fn transposed<'a>(
    rows: usize,
    row: impl Fn(usize) -> &'a [f32],
) -> [[f32; SQUARE_SIDE]; SQUARE_SIDE] {
    let mut square = [[0.0; SQUARE_SIDE]; SQUARE_SIDE];
    for (number, line) in square[..rows].iter_mut().enumerate() {
        put(line, row(number));
    }
    let mut columns = [[0.0; SQUARE_SIDE]; SQUARE_SIDE];
    // Compilers make shuffles of four by four.
    for (down, four) in square.as_chunks::<4>().0.iter().enumerate() {
        for (across, columns) in columns.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let [a, b, c, d] = [0, 1, 2, 3].map(|row| four[row].as_chunks::<4>().0[across]);
            for (at, column) in columns.iter_mut().enumerate() {
                column.as_chunks_mut().0[down] = [a[at], b[at], c[at], d[at]];
            }
        }
    }
    columns
}

/// Copies as much of a line as both have.
#[inline(always)]
pub(super) fn put(to: &mut [f32], from: &[f32]) {
    if let (Some(to), Some(from)) = (to.first_chunk_mut::<SQUARE_SIDE>(), from.first_chunk()) {
        return *to = *from;
    }
    to.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
}
