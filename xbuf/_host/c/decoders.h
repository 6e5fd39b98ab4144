/* Quantised matrices: a stretch of a row is unpacked into float32, scaled, and narrowed while it is in the cache. */

/* A stretch starts at a multiple of ALIGNED columns, where every packing starts a byte, a word or a block. */
enum { ALIGNED = 256, STRETCH = 4 * ALIGNED };

INLINE void nibbles(float *restrict out, const uint8_t *restrict src, const float *table, const int32_t *shifts, int count) {
    int at = 0;
#ifdef WITH_AVX2
    const __m256 low = _mm256_loadu_ps(table), high = _mm256_loadu_ps(table + 8);
    const __m256i by = _mm256_loadu_si256((const __m256i *)shifts);
    for (; at + 8 <= count; at += 8) _mm256_storeu_ps(out + at, look_up(src + at / 2, by, low, high));
#else
    for (; at + 8 <= count; at += 8) {
        const uint32_t word = (uint32_t) * (const any_i32 *)(src + at / 2);
        UNROLL for (int i = 0; i < 8; i++) out[at + i] = table[word >> shifts[i] & 15];
    }
#endif
    for (; at < count; at++) out[at] = table[src[at / 8 * 4 + shifts[at % 8] / 8] >> shifts[at % 8] % 8 & 15];
}

INLINE void unpack(float *restrict out, const Decoder *d, int64_t row, int64_t column, int count) {
    const int64_t packing = d->packing;
    const uint8_t *restrict src = d->codes + (packing == WORDS_DOWN ? row * d->bits / 32 : row) * d->pitch;
    if (packing == WORDS_DOWN) {
        const int shift = (int)(row * d->bits % 32), mask = (1 << d->bits) - 1;
        for (int at = 0; at < count; at++) out[at] = (float)(((const any_i32 *)src)[column + at] >> shift & mask);
    } else if (packing >= LOW_NIBBLES) {
        nibbles(out, src + column / 2, d->table, SHIFTS[packing - LOW_NIBBLES], count);
    } else if (packing == INT8) {
        for (int at = 0; at < count; at++) out[at] = (float)(int8_t)src[column + at];
    } else if (packing == UINT8) {
        for (int at = 0; at < count; at++) out[at] = (float)src[column + at];
    } else {
        widen((any_i32 *)out, src + column, (int)packing, count);
    }
}

/* Subtracting a zero point of +0 changes no bit. */
INLINE void rescale(float *restrict out, const Decoder *d, int64_t row, int64_t column, int count) {
    typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
    const float *restrict scales = d->scales + d->row_groups[row] * d->groups;
    const float *restrict zeros = d->zeros ? d->zeros + d->row_groups[row] * d->groups : NULL;
    if (d->column_groups) {
        const int32_t *groups = d->column_groups + column;
        for (int at = 0; at < count; at++) out[at] = (out[at] - (zeros ? zeros[groups[at]] : 0)) * scales[groups[at]];
    } else if (d->group == 1) {
        for (int at = 0; at < count; at++) out[at] = (out[at] - (zeros ? zeros[column + at] : 0)) * scales[column + at];
    } else {
        const uint32_t size = (uint32_t)d->group, first = (uint32_t)(d->phase + column);
        int at = 0;
        for (uint32_t group = first / size, end = size - first % size; at < count; group++, end += size) {
            const float scale = scales[group], zero = zeros ? zeros[group] : 0;
            const int stop = (int)LEAST(end, (uint32_t)count);
            for (; at + 8 <= stop; at += 8) *(Eight *)(out + at) = (*(Eight *)(out + at) - zero) * scale;
            for (; at < stop; at++) out[at] = (out[at] - zero) * scale;
        }
    }
}

static int decode(char *dst, const Decoder *d, int64_t start, int64_t count) {
    float values[STRETCH] __attribute__((aligned(LINE)));
    int special = 0;
    for (int64_t row = start / d->columns, column = start % d->columns; count > 0;) {
#ifdef WITH_AVX2
        const int whole = in_one_pass((uint16_t *)dst, d, row, (int)column, (int)LEAST(d->columns - column, count), &special);
        if (whole) {
            dst += 2 * whole, count -= whole, column += whole;
            if (column == d->columns) row++, column = 0;
            continue;
        }
#endif
        const int64_t first = column - column % ALIGNED;
        const int skipped = (int)(column - first), length = (int)LEAST(LEAST(STRETCH, d->columns - first), skipped + count);
        if (d->packing >= Q4_0) {
            const int64_t block = (row * d->columns + first) / BLOCKS[d->packing].elements;
            gguf_blocks(values, d->codes + block * BLOCKS[d->packing].bytes, (int)d->packing, length);
        } else {
            unpack(values, d, row, first, length);
            rescale(values, d, row, first, length);
        }
        special |= narrow((uint8_t *)dst, (const any_i32 *)values + skipped, (int)d->type, length - skipped);
        dst += (length - skipped) * size_of(d->type), count -= length - skipped, column = first + length;
        if (column == d->columns) row++, column = 0;
    }
    return special;
}
