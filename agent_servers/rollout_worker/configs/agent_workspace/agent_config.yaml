name: adder
system_prompt: "Today is {{date}}. Use the tool for sums, and reply with the result alone."
max_iterations: 6
llm_config: {temperature: 0.7, max_tokens: 256}
tools:
  - {name: add, yaml_path: tools/add.yaml, binding: "sums:add"}
