# run: -p functionalize,gradients
# The text that the Rust library prints. The input that the loss does not read gets zeros.
t0: f32[4] grad = argument
t1: f32[2] grad = argument
t2: f32[4] grad = aten.sin.default t0
t3: f32[] grad = aten.sum.default t2
t4: f32[4] grad, t5: f32[2] grad = firesteel.gradients t3, [0, 1]
return t4, t5
