// Loads and stores of packs: consecutive values of any type, moved up to 16 bytes at a time.

struct Words {
  unsigned at[16];
};

INLINE int item_size(int type) {
  if (type == FLOAT64) return 8;
  if (type == FLOAT32) return 4;
  return type == INT8 || type == UINT8 || type == BOOL ? 1 : 2;
}

// Alignment changes the width of an access, but never which thread gets which value, and so
// never the bits of a result.
INLINE int access_size(int type, int count, bool aligned) {
  return aligned ? clamped(count * item_size(type), 1, 16) : item_size(type);
}

// Field i of `size` bytes, for a size of 1 or 2.
INLINE unsigned field(const Words& words, int size, int i) {
  return (words.at[i * size / 4] >> (i * size % 4 * 8)) & ((1u << size * 8) - 1);
}

INLINE void append_field(Words& words, int size, int i, unsigned bits) {
  unsigned& word = words.at[i * size / 4];
  word = i * size % 4 == 0 ? bits : word | bits << (i * size % 4 * 8);
}

INLINE void read_words(Words& words, const void* array, int type, Index offset, int count,
                       bool aligned) {
  const char* from = static_cast<const char*>(array) + offset * item_size(type);
  const int size = access_size(type, count, aligned);
  UNROLLED(i, count * item_size(type) / size) {
    unsigned* to = words.at + i * size / 4;
    if (size == 16) {
      const uint4 v = reinterpret_cast<const uint4*>(from)[i];
      to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
    } else if (size == 8) {
      const uint2 v = reinterpret_cast<const uint2*>(from)[i];
      to[0] = v.x, to[1] = v.y;
    } else if (size == 4) {
      to[0] = reinterpret_cast<const unsigned*>(from)[i];
    } else if (size == 2) {
      append_field(words, 2, i, reinterpret_cast<const unsigned short*>(from)[i]);
    } else {
      append_field(words, 1, i, reinterpret_cast<const unsigned char*>(from)[i]);
    }
  }
}

INLINE void write_words(const Words& words, void* array, int type, Index offset, int count) {
  char* to = static_cast<char*>(array) + offset * item_size(type);
  const int size = access_size(type, count, variant::aligned);
  UNROLLED(i, count * item_size(type) / size) {
    const unsigned* from = words.at + i * size / 4;
    if (size == 16) {
      reinterpret_cast<uint4*>(to)[i] = uint4{from[0], from[1], from[2], from[3]};
    } else if (size == 8) {
      reinterpret_cast<uint2*>(to)[i] = uint2{from[0], from[1]};
    } else if (size == 4) {
      reinterpret_cast<unsigned*>(to)[i] = from[0];
    } else if (size == 2) {
      reinterpret_cast<unsigned short*>(to)[i] = field(words, 2, i);
    } else {
      reinterpret_cast<unsigned char*>(to)[i] = field(words, 1, i);
    }
  }
}

template <class Real>
INLINE Real decode(const Words& words, int type, int i) {
  switch (type) {
    case FLOAT64: return __hiloint2double(words.at[2 * i + 1], words.at[2 * i]);
    case FLOAT32: return __uint_as_float(words.at[i]);
    case BFLOAT16: return __uint_as_float(field(words, 2, i) << 16);
    case FLOAT16: return __half2float(__ushort_as_half(field(words, 2, i)));
    case INT16: return static_cast<short>(field(words, 2, i));
    case BOOL: return field(words, 1, i) != 0;
    case INT8: return static_cast<signed char>(field(words, 1, i));
    default: return field(words, item_size(type), i);
  }
}

// Rounds to odd, so that rounding again to a half type is as good as rounding once.
INLINE float on_the_way_to_half(double value) {
  const unsigned dropped = (1u << 29) - 1, low = __double2loint(value);
  return __hiloint2double(__double2hiint(value), (low | ((low & dropped) + dropped)) & ~dropped);
}
INLINE float on_the_way_to_half(float value) { return value; }

// One instruction rounds two values.
INLINE unsigned two_halves(int type, float low, float high) {
  if (type == FLOAT16) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const unsigned&>(pair);
  }
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const unsigned&>(pair);
}

// For INT8, the values must be within its range.
template <class Real>
INLINE void encode(Words& words, int type, const Real* values, int count) {
  UNROLLED(i, count) {
    if (type == FLOAT64) {
      words.at[2 * i] = __double2loint(values[i]);
      words.at[2 * i + 1] = __double2hiint(values[i]);
    } else if (type == FLOAT32) {
      words.at[i] = __float_as_uint(values[i]);
    } else if (type == INT8) {
      append_field(words, 1, i, __float2int_rn(values[i]) & 0xff);
    } else if (i % 2 == 0) {
      const float high = i + 1 < count ? on_the_way_to_half(values[i + 1]) : 0;
      words.at[i / 2] = two_halves(type, on_the_way_to_half(values[i]), high);
    }
  }
}

template <class Real>
INLINE void load_pack(Real* values, const void* array, int type, Index offset, int count,
                      bool aligned = variant::aligned) {
  Words words;
  read_words(words, array, type, offset, count, aligned);
  UNROLLED(i, count) values[i] = decode<Real>(words, type, i);
}

template <class Real>
INLINE void store_pack(const Real* values, void* array, int type, Index offset, int count) {
  Words words;
  encode(words, type, values, count);
  write_words(words, array, type, offset, count);
}

template <class Real>
INLINE void round_pack(Real* values, int type, int count) {
  Words words;
  encode(words, type, values, count);
  UNROLLED(i, count) values[i] = decode<Real>(words, type, i);
}

template <class Real>
INLINE Real load_one(const void* array, int type, Index offset) {
  Real value;
  load_pack(&value, array, type, offset, 1);
  return value;
}

// In each case the access is to a constant type. A loop over the types would leave a stack frame.
INLINE double load_one(const Buffer& buffer, Index offset) {
  switch (buffer.data ? buffer.dtype : ABSENT) {
    case FLOAT16: return load_one<double>(buffer.data, FLOAT16, offset);
    case BFLOAT16: return load_one<double>(buffer.data, BFLOAT16, offset);
    case FLOAT32: return load_one<double>(buffer.data, FLOAT32, offset);
    case FLOAT64: return load_one<double>(buffer.data, FLOAT64, offset);
    default: return 0;
  }
}

INLINE void store_one(double value, const Buffer& buffer, Index offset) {
  switch (buffer.data ? buffer.dtype : ABSENT) {
    case FLOAT16: return store_pack(&value, buffer.data, FLOAT16, offset, 1);
    case BFLOAT16: return store_pack(&value, buffer.data, BFLOAT16, offset, 1);
    case FLOAT32: return store_pack(&value, buffer.data, FLOAT32, offset, 1);
    case FLOAT64: return store_pack(&value, buffer.data, FLOAT64, offset, 1);
  }
}

INLINE double given_count_at(const Call& call, Index at) {
  const void* counts = call.given_count;
  if (call.given_count.dtype == INT64) return static_cast<const Index*>(counts)[at];
  return static_cast<const double*>(counts)[at];
}
