# run: -p lower,schedule
v0: f32[2, 3] = input
v1: f32[3] = input
v2: f32[3] = aten.exp.default v1
overwrite v0, v2
return v2
