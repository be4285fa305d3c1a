# run: -p lower,schedule
# A hint only guides choices, so none is too large.
symbol s0: int !least(2) !hint(9223372036854775807)
v0: f32[s0] = input
v1: f32[s0] = aten.exp.default v0
v2: f32[] = aten.sum.default v1
return v1, v2
