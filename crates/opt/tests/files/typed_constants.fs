# run: -p simplify
# Equal calls merge, and `s0 - 1` is not `s0 - 1.0`.
symbol s0: int !least(2) !hint(8)
v0: i64[s0] = input
v1: i64[s0] = aten.add.Tensor v0, s0 - 1, 1
v2: i64[s0] = aten.add.Tensor v0, s0 - 1, 1
v3: f32[s0] = aten.add.Tensor v0, py.sub(s0, 1.0), 1
v4: f32[s0] = aten.neg.default v3
return v1, v2, v3
