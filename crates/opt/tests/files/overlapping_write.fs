# run: -p functionalize
# Eager refuses to write to an expanded tensor.
t0: f32[4] = argument
t1: f32[3, 4]{0, 1} = view aten.expand.default t0, [3, 4]
t2: f32[3, 4] = aten.neg.default t1
write t1, t2 !reads(t1)  @ model.py:7
return
