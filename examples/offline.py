"""A batch, a conversation and a stream, with the engine in this process: python examples/offline.py [MODEL]"""

import sys

from vattn import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
params = SamplingParams(temperature=0, max_tokens=24, stop="\n")

with LLM(model, max_model_len=2048) as llm:
    for result in llm.generate(["The capital of France is", "One, two, three,"], params):
        print(f"{result.prompt}{result.outputs[0].text}")

    messages = [{"role": "user", "content": "What is the capital of Italy?"}]
    answer = llm.chat(messages, params)[0].outputs[0].text
    print(answer)

    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "And of Japan?"}]
    for piece in llm.stream(messages, params):
        print(piece.outputs[0].text, end="", flush=True)
    print()
