"""One label equals the class count. The error comes late, names no value and kills the GPU."""

import torch
import torch.nn.functional as F

N_CLASSES = 10

torch.manual_seed(0)
batches = [(torch.randn(256, 32), torch.randint(N_CLASSES, (256,))) for _ in range(5)]
batches[3][1][17] = N_CLASSES

model = torch.nn.Linear(32, N_CLASSES).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step, (x, y) in enumerate(batches):
    x, y = x.cuda(), y.cuda()
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
print("finished")
