# run: -p forward
# run: -p forward --memory-budget 16384
# run: -p backward --memory-budget 16384
# With room for one activation, the middle one is saved, and each of the others is recomputed when its turn comes.
v0: f32[64, 64] = input
v1: f32[64, 64] grad = input
v2: f32[64, 64] grad = aten.mm.default v0, v1
v3: f32[64, 64] grad = aten.mm.default v2, v1
v4: f32[64, 64] grad = aten.mm.default v3, v1
v5: f32[64, 64] grad = aten.mm.default v4, v1
return v5
