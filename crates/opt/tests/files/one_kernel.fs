# run: -p lower,schedule
# A chain of pointwise operators on a transposed view is one kernel, with no buffer in between.
v0: f32[8, 16] = input
v1: f32[16, 8]{1, 16} = aten.t.default v0
v2: f32[16, 8]{1, 16} = aten.neg.default v1
v3: f32[16, 8]{1, 16} = aten.exp.default v2
return v3
