"""The same loop with a check: the error names the value, and the GPU goes on working."""

import torch
import torch.nn.functional as F

import cudadbg

N_CLASSES = 10

torch.manual_seed(0)
batches = [(torch.randn(256, 32), torch.randint(N_CLASSES, (256,))) for _ in range(5)]
batches[3][1][17] = N_CLASSES

model = torch.nn.Linear(32, N_CLASSES).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step, batch in enumerate(batches):
    x, y = cudadbg.to_device(batch)
    try:
        cudadbg.check_targets(y, N_CLASSES)
    except cudadbg.CheckError as error:
        print(f"step {step}: skipped. {error}")
        continue
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
print("finished")
