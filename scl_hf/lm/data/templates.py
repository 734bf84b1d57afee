"""Our chat templates, for models that have none. They keep to the Jinja that llama.cpp also runs."""

BOS = "{{- bos_token }}"
# The space that SentencePiece puts before a text, but not after a BOS.
SPACE = "{%- if messages[0]['content'][:1] != ' ' %}{{ ' ' }}{%- endif %}"

INSTRUCTION = r"""
{%- if tools %}
    {{- '### Tools:\n' }}
    {%- for tool in tools %}
        {{- tool | tojson }}{{ '\n' }}
    {%- endfor %}
    {{- '\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message['role'] == 'assistant' %}
        {{- '### Response:\n' }}
        {%- if message['reasoning_content'] %}
            {{- '<think>\n' + message['reasoning_content'] + '\n</think>\n\n' }}
        {%- endif %}
        {%- if message['content'] %}
            {{- message['content'] }}
        {%- endif %}
        {%- if message['tool_calls'] %}
            {%- for call in message['tool_calls'] %}
                {%- if message['content'] or not loop.first %}
                    {{- '\n' }}
                {%- endif %}
                {{- '<tool_call>{"name": "' + call['function']['name'] + '", "arguments": ' }}
                {{- call['function']['arguments'] | tojson }}{{ '}</tool_call>' }}
            {%- endfor %}
        {%- endif %}
        {{- eos_token + '\n\n' }}
    {%- elif message['role'] == 'system' %}
        {{- '### System:\n' + message['content'] + '\n\n' }}
    {%- elif message['role'] == 'tool' %}
        {{- '### Tool result:\n' + message['content'] + '\n\n' }}
    {%- else %}
        {{- '### Instruction:\n' + message['content'] + '\n\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '### Response:\n' }}
{%- endif %}""".lstrip()

PLAIN = """
{%- for message in messages %}
    {{- message['content'] }}
    {%- if message['role'] == 'assistant' %}
        {{- eos_token }}
    {%- endif %}
{%- endfor %}""".lstrip()

BUILT_IN = {"instruction": INSTRUCTION, "plain": PLAIN}


def is_plain(template: object) -> bool:
    return template in (PLAIN, BOS + PLAIN, BOS + SPACE + PLAIN)
