# run: -p backward
# Eager would refuse this call, which no type rule covers. Its derivative is an error, and no panic.
v0: f32[3] grad = input
v1: f32[3, 2] grad = input
v2: f32[2] grad = aten.mm.default v0, v1
return v2
