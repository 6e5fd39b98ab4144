/* The commonest schemes to bfloat16 in one pass, for AVX2: values go from their codes to the result in registers. */

/* The values of the eight 4-bit codes in a word. `shifts` says where each is. */
INLINE __m256 look_up(const uint8_t *word, __m256i shifts, __m256 low, __m256 high) {
    __m256i codes = _mm256_srlv_epi32(_mm256_set1_epi32(*(const any_i32 *)word), shifts);
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, codes), _mm256_permutevar8x32_ps(high, codes),
                            (__m256)_mm256_slli_epi32(codes, 28));
}

/* Part of a row of a matrix. `scale` and `zero` are those of its first group, which has `left` more columns. */
typedef struct {
    const uint8_t *codes;
    const float *scale, *zero;
    int64_t left;
    int count, shift;
} Span;

/* Work out 16 values at a time. Either each column has a scale of its own, or the 16 share one. */
INLINE int by_value(uint16_t *dst, const Decoder *d, Span s, int packing, int is_per_column) {
    const int is_looked_up = packing != E4M3FN && packing != WORDS_DOWN;
    const __m256 none = {0}, low = is_looked_up ? _mm256_loadu_ps(d->table) : none,
                 high = is_looked_up ? _mm256_loadu_ps(d->table + 8) : none;
    const __m256i shifts = is_looked_up ? _mm256_loadu_si256((const __m256i *)SHIFTS[d->packing - LOW_NIBBLES])
                                        : _mm256_set1_epi32(s.shift);
    const __m256i mask = _mm256_set1_epi32(packing == WORDS_DOWN ? (1 << d->bits) - 1 : 0);
    const int64_t size = d->group;
    __m256i largest = {0};
    for (int64_t at = 0, group = 0; at < s.count; at += 16) {
        __m256 v[2];
        if (packing == E4M3FN) from_float8(v, s.codes + at, FLOATS[E4M3FN]);
        UNROLL for (int i = 0; i < 2; i++) {
            const int64_t column = at + 8 * i;
            if (is_looked_up) v[i] = look_up(s.codes + column / 2, shifts, low, high);
            if (packing == WORDS_DOWN)
                v[i] = _mm256_cvtepi32_ps(
                    _mm256_srlv_epi32(_mm256_loadu_si256((const __m256i *)(s.codes + 4 * column)), shifts) & mask);
            if (s.zero) v[i] -= is_per_column ? _mm256_loadu_ps(s.zero + column) : _mm256_set1_ps(s.zero[group]);
            v[i] *= is_per_column ? _mm256_loadu_ps(s.scale + column) : _mm256_set1_ps(s.scale[group]);
        }
        _mm256_storeu_si256((__m256i *)(dst + at), _mm256_permute4x64_epi64(to_bfloat16(v[0], v[1], &largest), 0xd8));
        if (!(s.left -= 16)) s.left = size, group++;
    }
    return is_past_bfloat16(largest);
}

/* A long group of 4-bit codes has only 16 values, so those are worked out once, and each code looks up its two bytes. */
INLINE int by_table(uint16_t *dst, const Decoder *d, Span s, int packing) {
    const __m256i bytes_apart = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    const __m256 first = _mm256_loadu_ps(d->table), second = _mm256_loadu_ps(d->table + 8);
    const int64_t size = d->group;
    __m256i largest = {0};
    for (int64_t at = 0, end = s.left, group = 0; at < s.count; end += size, group++) {
        const float zero = s.zero ? s.zero[group] : 0, scale = s.scale[group];
        __m256i table = _mm256_shuffle_epi8(to_bfloat16((first - zero) * scale, (second - zero) * scale, &largest), bytes_apart);
        table = _mm256_permutevar8x32_epi32(table, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        const __m256i low = _mm256_permute2x128_si256(table, table, 0), high = _mm256_permute2x128_si256(table, table, 0x11);
        for (const int64_t stop = LEAST(end, s.count); at < stop; at += 32) {
            __m256i pairs = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)(s.codes + at / 2)));
            __m256i codes = packing == LOW_NIBBLES ? pairs | _mm256_slli_epi16(pairs, 4)
                                                   : _mm256_srli_epi16(pairs, 4) | _mm256_slli_epi16(pairs, 8);
            codes &= _mm256_set1_epi8(15);
            __m256i lower = _mm256_shuffle_epi8(low, codes), upper = _mm256_shuffle_epi8(high, codes);
            __m256i a = _mm256_unpacklo_epi8(lower, upper), b = _mm256_unpackhi_epi8(lower, upper);
            _mm256_storeu_si256((__m256i *)(dst + at), _mm256_permute2x128_si256(a, b, 0x20));
            _mm256_storeu_si256((__m256i *)(dst + at + 16), _mm256_permute2x128_si256(a, b, 0x31));
        }
    }
    return is_past_bfloat16(largest);
}

/* Decode as many as possible of `count` values in one row, and return how many that was. */
static int in_one_pass(uint16_t *dst, const Decoder *d, int64_t row, int column, int count, int *special) {
    const int64_t packing = d->packing;
    const int is_in_bytes = packing == LOW_NIBBLES || packing == HIGH_NIBBLES;
    const int is_known = d->group == 1 ? packing == AWQ_NIBBLES || packing == WORDS_DOWN
                                       : (is_in_bytes || packing == E4M3FN) && (d->group | d->phase) % 16 == 0;
    if (!is_known || d->type != BFLOAT16 || d->column_groups || column % 16) return 0;
    const uint32_t size = (uint32_t)d->group, first = (uint32_t)d->phase + (uint32_t)column;
    const int64_t group = d->row_groups[row] * d->groups + first / size;
    Span s = {d->codes, d->scales + group, d->zeros ? d->zeros + group : NULL, size - first % size, count / 16 * 16, 0};
    if (packing == WORDS_DOWN) {
        s.codes += row * d->bits / 32 * d->pitch + 4 * (int64_t)column, s.shift = (int)(row * d->bits % 32);
        *special |= by_value(dst, d, s, WORDS_DOWN, 1);
        return s.count;
    }
    s.codes += row * d->pitch + (packing == E4M3FN ? column : column / 2);
    if (is_in_bytes && (size | first | (uint32_t)s.count) % 32 == 0)
        *special |= packing == LOW_NIBBLES ? by_table(dst, d, s, LOW_NIBBLES) : by_table(dst, d, s, HIGH_NIBBLES);
    else
        *special |= is_in_bytes         ? by_value(dst, d, s, LOW_NIBBLES, 0)
                    : packing == E4M3FN ? by_value(dst, d, s, E4M3FN, 0)
                                        : by_value(dst, d, s, AWQ_NIBBLES, 1);
    return s.count;
}
