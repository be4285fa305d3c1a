# run: -p lower
# A scanned operand has one dimension more than the body's input.
v0: f32[] = input
region0 = graph {
    v0: f32[] = input
    return v0
}
v1: f32[9] = firesteel.scan [v0], 0, region0, 0, 1, 9, false
return v1
