# run: -p backward
# run: -p lower,schedule
# The backward of a loop is a loop in the other direction. Once lowered, a turn writes its results in place.
v0: f32[4] grad = input
v1: f32[9, 4] grad = input
region0 = graph {
    v0: f32[4] grad = input
    v1: f32[4] grad = input
    v2: f32[4] grad = aten.mul.Tensor v0, v1
    v3: f32[4] grad = aten.neg.default v2
    return v2, v3
}
v2: f32[4] grad, v3: f32[9, 4] grad = firesteel.scan [v0, v1], 0, region0, 1, 1, 9, false
return v2, v3
