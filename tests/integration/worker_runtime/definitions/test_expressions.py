async def test_times_and_numbers_work_in_a_run(engine):
    definition = """
    inputSchema: {properties: {rates: {$ref: "#/$defs/rates"}}, $defs: {rates: {uniqueItems: true, default: [0.5, 1]}}}
    steps:
      - name: a
        when: "${run.startTime > timestamp(0) && input.parcel % 10 == 1}"
        activity: {name: note, input: "${{'hour': timestamp(input.at).getHours('Asia/Kolkata'), 'id': input.parcel}}"}
    output: ["${steps.a.output}", "${input.rates.map(x, x * 0.5)}", "${input.at.matches('^[0-9]{4}-')}"]
    """
    input = {"at": "2027-05-04T18:00:00+05:00", "parcel": 9400111899223197428491}
    assert await engine.run(definition, input) == [{"hour": 18, "id": input["parcel"]}, [0.25, 0.5], True]
