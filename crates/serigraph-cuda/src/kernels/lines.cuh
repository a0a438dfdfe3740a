// Kernels in which a team of threads shares a line of elements. A team is part of a warp, or a
// whole block. Threads without a line repeat the last one, since none may skip a shuffle.

#define COMBINING(Op) [](auto a, auto b) { return Op(a, b); }

// Gives every thread of a team the combination of all their values.
template <int TEAM, class T, class Combine> FUNCTION T across_team(T x, Combine combine) {
  UNROLLED(step, 5) {
    if (1 << step < TEAM) x = combine(x, (T)__shfl_xor_sync(~0u, +x, 1 << step));
  }
  if constexpr (TEAM > 32) {
    __shared__ T warps[TEAM / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = across_team<TEAM / 32>(warps[threadIdx.x % (TEAM / 32)], combine);
  }
  return x;
}

// Reduces each part of PART elements of each line. Results are numbered part by part.
template <class I, I LINES, I LEN, I PART, int TEAM, int V, class T, class Read, class Combine, class Put>
FUNCTION void reduce(Read read, T total, Combine combine, Put put) {
  constexpr I TEAMS = LINES * ((LEN + PART - 1) / PART);
  const I team = thread_number<I>() / TEAM, member = threadIdx.x % TEAM;
  const I work = Min<I>(team, TEAMS - 1), first = work / LINES * PART;
  for (I at = first + member * V; at < Min<I>(first + PART, LEN); at += TEAM * V) {
    const auto x = read(work % LINES, at);
    UNROLLED(v, V) total = combine(total, (T)x.at[v]);
  }
  total = across_team<TEAM>(total, combine);
  if (team < TEAMS && member == 0) put(work, Pack<T, 1>{{total}});
}

// Each thread scans one part of a line, starting from the totals of the parts before it.
template <class I, I LINES, I LEN, I PART, class T, class Read, class Totals, class Combine, class Put>
FUNCTION void scan(Read read, Totals totals, T total, Combine combine, Put put) {
  const I line = thread_number<I>() % LINES, part = thread_number<I>() / LINES;
  if (part >= (LEN + PART - 1) / PART) return;
  for (I earlier = 0; earlier < part; ++earlier) {
    total = combine(total, (T)totals(earlier * LINES + line).at[0]);
  }
  for (I at = part * PART; at < Min<I>(part * PART + PART, LEN); ++at) {
    total = combine(total, (T)read(line, at).at[0]);
    put(line, at, Pack<T, 1>{{total}});
  }
}

// A thread's share of a line: KEPT packs in registers, or if that is 0, read again in each pass.
// Sums are taken in `Sum`.
template <class I, I LINES, I LEN, int TEAM, int V, int KEPT, class F, class Sum, class Read>
struct Line {
  typedef F Float;
  Read read;
  const I number = Min<I>(thread_number<I>() / TEAM, LINES - 1);
  Pack<F, V> kept[KEPT ? KEPT : 1];

  template <class Visit> FUNCTION void positions(Visit visit) {
    const I first = threadIdx.x % TEAM * V;
    if constexpr (KEPT > 0) {
      UNROLLED(i, KEPT) if (first + i * TEAM * V < LEN) visit(i, first + i * TEAM * V);
    } else {
      for (I at = first; at < LEN; at += TEAM * V) visit(0, at);
    }
  }

  FUNCTION Line(Read read) : read(read) {
    if constexpr (KEPT > 0) positions([&](int i, I at) { kept[i] = read(number, at); });
  }

  template <class Visit> FUNCTION void packs(Visit visit) {
    positions([&](int i, I at) { visit(at, KEPT ? kept[i] : read(number, at)); });
  }

  FUNCTION F greatest() {
    F most = -INFINITE;
    packs([&](I, Pack<F, V> x) { UNROLLED(v, V) most = Max(most, x.at[v]); });
    return across_team<TEAM>(most, COMBINING(Max));
  }

  template <class Term> FUNCTION F sum(Term term) {
    Sum total = 0;
    packs([&](I, Pack<F, V> x) { UNROLLED(v, V) total += term(x.at[v]); });
    return (F)across_team<TEAM>(total, COMBINING(Add));
  }

  template <class Term> FUNCTION F mean(Term term) { return sum(term) / (F)LEN; }

  template <class Put, class Map> FUNCTION void write(Put put, Map map) {
    if (thread_number<I>() / TEAM >= LINES) return;
    packs([&](I at, Pack<F, V> x) {
      UNROLLED(v, V) x.at[v] = map(x.at[v]);
      put(number, at, x);
    });
  }
};

template <bool LOG, class Line, class Put> FUNCTION void softmax(Line& line, Put put) {
  typedef typename Line::Float F;
  const F most = line.greatest(), sum = line.sum([=](F x) { return Exp(x - most); });
  const F scale = LOG ? Log(sum) : 1 / sum;
  line.write(put, [=](F x) { return LOG ? x - most - scale : Exp(x - most) * scale; });
}

template <bool CENTERED, class Line, class Put>
FUNCTION void normalize(Line& line, f64 epsilon, Put put) {
  typedef typename Line::Float F;
  const F mean = CENTERED ? line.mean([](F x) { return x; }) : 0;
  // What the mean's rounding leaves is all that a flat line has, and the scale would magnify it.
  const F rest = CENTERED ? line.mean([=](F x) { return x - mean; }) : 0;
  const F variance = line.mean([=](F x) { return (x - mean - rest) * (x - mean - rest); });
  const F scale = 1 / Sqrt(variance + (F)epsilon);
  line.write(put, [=](F x) { return (x - mean - rest) * scale; });
}
